"""The runners that read text."""
