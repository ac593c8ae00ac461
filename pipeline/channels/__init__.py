"""The illumination channels, as functions from a uint8 (H, W, 3) image to an (H, W) or (C, H, W) array."""
