"""Audio, images and video: their values and their files."""
