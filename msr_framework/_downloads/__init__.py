"""Where a stage's files are, and getting them from the Hugging Face hub."""
