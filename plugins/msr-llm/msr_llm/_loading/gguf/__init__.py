"""The file formats that weights come in. Each is read as a `Source`."""
