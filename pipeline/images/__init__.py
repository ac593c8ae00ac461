"""Decoding, verifying, resizing and hashing images. Building, prediction and correction share this code."""
