"""The token engine: tokens or embeddings in, tokens out. It knows no text and no files."""
