"""The back end in stock torch operators. It runs anywhere, and the others are tested against it."""
