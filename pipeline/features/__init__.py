"""High-level intuitive features and low-level statistics of a lesion, from an image and its mask."""
