"""Built-in preprocessing steps, as pure functions of uint8 (H, W, 3) arrays."""
