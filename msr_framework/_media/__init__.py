"""Audio, images, video and subtitles: their values and their files."""
