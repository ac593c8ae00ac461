from contextlib import contextmanager
from pathlib import Path

import pytest
from scipy import ndimage

from dermprep.model import train
from dermprep.model.evaluation import report
from dermprep.pipeline import build
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_file
from tests.model.evaluation.helpers import TINY_RECIPE, build_clinic_store

ONE_EPOCH = {"epochs": 1, "device": "cpu"}


def train_tiny(store, out="run", **options):
    return train(store, out, **TINY_RECIPE | options)


def train_interrupted(store, out=None, after_epochs=1, **options):
    """Call `train`, and raise `KeyboardInterrupt` in its callback once `after_epochs` epochs are complete."""
    epochs = []

    def interrupt_training(epoch):
        epochs.append(epoch)
        if len(epochs) == after_epochs:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_tiny(store, out, on_epoch=interrupt_training, **options)


def read_weights(directory):
    """Return the content of the weights file of the run in `directory`, or of each of its folds."""
    paths = sorted(Path(directory).rglob("weights.safetensors"))
    assert paths
    return [path.read_bytes() for path in paths]


def format_options(options):
    return [f"--{name}={value}" for name, value in options.items()]


@contextmanager
def enter_temporary_directory(tmp_path_factory):
    """Isolate a module-scoped fixture, which is set up before `isolate_working_directory`."""
    directory = tmp_path_factory.mktemp("module")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield directory


def disable_html_report(monkeypatch):
    """Write an empty report. Rendering one takes three quarters of the time of `train_tiny`."""
    monkeypatch.setattr(report, "_write_report", lambda run: write_file(run.directory / "report.html", ""))


def build_small_store(directory, client):
    """Build ``store.zarr`` in `directory`, with 6 training, 2 validation and 2 test images of distinct patients."""
    splits = ["train"] * 6 + ["validation"] * 2 + ["test"] * 2
    rows = [(seed, split, f"p{seed}") for seed, split in enumerate(splits)]
    return Path(build_clinic_store(directory / "store", rows, client))


def build_loose_mask_store(directory, client):
    """Build a store of 12 patients with 2 lesions each, whose masks are dilated by 3 pixels."""
    rows = ["image,mask,patient,split"]
    for index in range(24):
        rgb, mask = generate_lesion(200 + index, 60, 80)
        write_file(directory / f"loose/{index}.png", rgb)
        write_file(directory / f"loose/{index}_mask.png", ndimage.binary_dilation(mask, iterations=3))
        rows.append(f"{index}.png,{index}_mask.png,p{index // 2},train")
    table_path = write_file(directory / "loose/list.csv", "\n".join(rows))
    return build("folder", table_path, directory / "loose.zarr", size=32, client=client).store
