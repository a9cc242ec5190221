"""An MCP server, on standard input and output."""

from mcp.server import MCPServer

server = MCPServer("stock", log_level="WARNING")


@server.tool()
def items_in_stock(item: str) -> str:
    """Tells how many of an item the shop has in stock."""
    count = {"kettle": 7, "lamp": 23}.get(item.lower().removesuffix("s"), 0)
    return f"{count} in stock"


if __name__ == "__main__":
    server.run()
