"""The stage `llm.vision`, which runs the image encoder that a family declares."""
