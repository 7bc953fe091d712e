"""Image decoding for every supported format, signed PNG output, and synthetic images."""
