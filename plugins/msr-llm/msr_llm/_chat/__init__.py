"""From a request to a prompt, and from sampled tokens to text, reasoning and tool calls."""
