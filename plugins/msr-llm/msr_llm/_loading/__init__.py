"""From an artifact's files to a model on a back end."""
