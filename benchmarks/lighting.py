"""The coefficient of variation of V on skin, before and after correction: ``python -m benchmarks.lighting STORE...``"""

import sys

import numpy as np

from dermprep.pipeline import Store, open_store


def measure_variation(store: Store):
    """Return the (2, images) coefficients of variation outside the true mask: of V, and of `corrected_v`."""
    coefficients = []
    for index in store.select(masked=True):
        is_skin = store.read("mask", index) == 0
        if is_skin.any():
            channels = (store.read("rgb", index).max(axis=0), store.read("corrected_v", index))
            skin_values = [channel[is_skin].astype(float) for channel in channels]
            coefficients.append([values.std() / values.mean() for values in skin_values])
    return np.transpose(coefficients)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        before, after = measure_variation(open_store(path))
        worse_fraction = np.mean(after > 1.05 * before)
        print(f"{path}: {before.mean():.4f} to {after.mean():.4f}; {worse_fraction:.1%} of {len(before)} over 5% worse")
