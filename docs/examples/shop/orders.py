"""A tool. Its table stands where a database would."""

ORDERS = {
    12: {"item": "kettle", "status": "shipped", "arrives": "Friday"},
    15: {"item": "lamp", "status": "packed"},
}


def order_status(number: int) -> dict[str, str]:
    """Gives the item and the status of the order with that number."""
    if number not in ORDERS:
        raise ValueError(f"there is no order {number}")
    return ORDERS[number]
