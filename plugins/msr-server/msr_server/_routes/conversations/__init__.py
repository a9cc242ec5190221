"""Chat and Responses: two forms of asking for the next turn of a conversation."""
