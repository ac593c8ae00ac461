"""The real packaged model, as far as it can be checked without its encoder's weights."""

import re

import pytest
import safetensors.torch
import timm

from dermprep.model import load
from dermprep.model.inference.training_sets import TrainingSet
from dermprep.model.networks.encoder_file import ENCODER_KEY_PREFIX
from dermprep.model.networks.registry import create_network
from dermprep.model.networks.weights import load_tensors, read_stored_digest
from dermprep.model.runs.layout import PACKAGED_RUN_DIRECTORY, WEIGHTS_FILENAME
from dermprep.model.runs.run import open_runs
from dermprep.pipeline import DermprepError

MAX_BYTE_COUNT = 5_000_000
WEIGHTS_PATH = PACKAGED_RUN_DIRECTORY / WEIGHTS_FILENAME


@pytest.fixture
def run():
    return open_runs("pretrained")[0]


def test_size_is_within_the_limit():
    assert sum(path.stat().st_size for path in PACKAGED_RUN_DIRECTORY.rglob("*")) <= MAX_BYTE_COUNT


def test_only_the_files_of_a_shared_run_are_present():
    names = {path.name for path in PACKAGED_RUN_DIRECTORY.glob("[!.]*")}
    assert names == {"README.md", "run.json", "images.json", WEIGHTS_FILENAME}


@pytest.mark.parametrize("name", ["run.json", "images.json"])
def test_records_have_no_path_or_id(name):
    assert re.findall(r"[/\\]|ISIC_\d|PAT_\d", (PACKAGED_RUN_DIRECTORY / name).read_text()) == []


def test_card_has_no_absolute_path():
    assert re.findall(r"(?<![\w/:.)\]-])/\w+/\S*", (PACKAGED_RUN_DIRECTORY / "README.md").read_text("utf-8")) == []


def test_training_images_are_all_public(run):
    training_set = TrainingSet.from_run(run)
    assert training_set.datasets == ["isic2017", "pad-ufes-20"]
    assert not training_set.has_private_images


def test_weights_are_those_of_the_records(run):
    assert read_stored_digest(WEIGHTS_PATH) == run.results.weights_digest


def test_weights_are_the_whole_network_except_the_encoder(run):
    network = create_network(run.configuration.recipe, run.configuration.scaling.channel_names)
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    for key in run.results.omitted_encoder.keys:
        del shapes[ENCODER_KEY_PREFIX + key]
    assert {key: tensor.shape for key, tensor in load_tensors(WEIGHTS_PATH).items()} == shapes
    assert [key for key in shapes if key.startswith(ENCODER_KEY_PREFIX)] == []


def test_random_encoder_is_refused(run):
    safetensors.torch.save_file(
        timm.create_model(run.configuration.recipe.encoder).half().state_dict(), "a.safetensors"
    )
    with pytest.raises(DermprepError, match="digest differs"):
        load(weights="a.safetensors")
