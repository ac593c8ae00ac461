import shutil
from pathlib import Path

import pytest

from dermprep.model import load, predict, train
from dermprep.pipeline import DermprepError, build
from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import corrupt_file


def get_blue(rgb):
    return rgb[..., 2]


@pytest.fixture(scope="module")
def custom_channel_run(client, tmp_path_factory):
    """A run that was trained on the channel `get_blue`. Its six source images are in ``data`` beside it."""
    directory = tmp_path_factory.mktemp("custom_channel")
    source = write_lesions(directory / "data", 6, height=48, width=64)
    store = build("folder", source, directory / "store.zarr", size=32, channels=[get_blue], client=client).store
    train(store, directory / "run", recipe="scratch", width=2, epochs=1, channels="get_blue,gray")
    return directory / "run"


def test_load_rejects_corrupt_weights(trained_run):
    corrupt_file(shutil.copytree(trained_run, "run") / Path("weights.safetensors"))
    with pytest.raises(DermprepError, match=r"weights\.safetensors is damaged"):
        load("run")


def test_load_rejects_weights_of_another_run(trained_run, custom_channel_run):
    shutil.copy(custom_channel_run / "weights.safetensors", shutil.copytree(trained_run, "run"))
    with pytest.raises(DermprepError, match="not the file that this run wrote"):
        load("run")


def test_load_requires_custom_channel(custom_channel_run):
    with pytest.raises(DermprepError, match="needs the channel get_blue"):
        load(custom_channel_run)


def test_predict_passes_custom_channel_to_load(custom_channel_run):
    result = predict(custom_channel_run, custom_channel_run.parent / "data", "out", channels=[get_blue])
    assert len(result.written) == 6


def test_load_rejects_unknown_outline(trained_run):
    with pytest.raises(DermprepError, match="`outline='wide'` must be one of"):
        load(trained_run, outline="wide")
