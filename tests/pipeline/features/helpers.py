import numpy as np

Y, X = np.mgrid[-200:200, -256:256] + 0.5
RADIUS = np.hypot(X, Y)
BROWN_IMAGE = np.full((400, 512, 3), (120, 80, 50), np.uint8)
