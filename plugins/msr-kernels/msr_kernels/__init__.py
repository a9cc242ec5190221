"""Quick arithmetic for any model."""
