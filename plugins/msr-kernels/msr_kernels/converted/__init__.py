"""The cache on disk of what is made from a model's files, so that a second start need not make it again."""
