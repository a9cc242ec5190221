"""Finding plugins, and holding a topology against what they declare."""
