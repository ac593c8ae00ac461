import numpy as np


def add_circular_frame(rgb):
    """Set the pixels outside the inscribed ellipse to black, like the frame of a dermoscope."""
    y, x = np.ogrid[-1 : 1 : len(rgb) * 1j, -1 : 1 : rgb.shape[1] * 1j]
    return rgb * (np.hypot(y, x) < 1)[..., None].astype(np.uint8)


def create_constant_image(color):
    return np.full((8, 8, 3), color, np.uint8)
