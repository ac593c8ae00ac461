import numpy as np

from dermprep.model import load
from dermprep.pipeline import open_store


def test_test_time_augmentation_averages_four_flipped_views(lesion_store, trained_run):
    store = open_store(lesion_store)
    single_view, augmented = (load(trained_run, device="cpu", flips=flips) for flips in (False, True))
    arrays = {name: store.read_rows(name, [0, 1]) for name in single_view.channels}
    views = []
    for axes in ((), (-1,), (-2,), (-1, -2)):
        flipped_arrays = {name: np.flip(values, axes).copy() for name, values in arrays.items()}
        views.append(np.flip(single_view.backend(flipped_arrays), axes))
    maps = augmented.backend(arrays)
    assert np.abs(maps - np.mean(views, axis=0)).mean() < np.abs(maps - views[0]).mean() / 5
