"""Building a checked topology's stages in this process, to run them or to download their files."""
