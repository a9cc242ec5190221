"""The cache of converted models, which spares a second start the conversion."""
