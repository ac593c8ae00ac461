"""Training, scoring and predicting with a user's network, whose module is imported only when it is named."""

import sys
from pathlib import Path

import pytest
from torch import nn

from dermprep.model import evaluate, predict, train
from dermprep.pipeline import DermprepError
from tests.helpers import write_file
from tests.model.training.conftest import skip_html_report as skip_html_report
from tests.model.training.conftest import small_store as small_store
from tests.model.training.helpers import ONE_EPOCH, enter_temporary_directory, train_interrupted

MODULE_SOURCE = """
import pathlib
from torch import nn

pathlib.Path("imported").touch()

def create_relu(in_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))

def create_tanh(in_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1))
"""
NETWORK = "custom_net:create_relu"


@pytest.fixture(autouse=True)
def write_network_module():
    write_file("custom_net.py", MODULE_SOURCE)
    yield
    sys.modules.pop("custom_net", None)


@pytest.fixture(scope="module")
def custom_run(lesion_store, tmp_path_factory):
    with enter_temporary_directory(tmp_path_factory) as directory:
        write_file("custom_net.py", MODULE_SOURCE)
        train(lesion_store, directory / "run", network=NETWORK, epochs=10, learning_rate=0.03, device="cpu")
    del sys.modules["custom_net"]
    return directory / "run"


def test_train_command_suggests_network_option(small_store, run_cli):
    result = run_cli("train", "--store", small_store, "--out", "run", "--network", NETWORK, "--epochs", 1)
    assert result.stdout.endswith(f"--network {NETWORK}\n")


@pytest.mark.parametrize("command", ["evaluate", "predict", "train"])
def test_command_imports_nothing_without_network_option(custom_run, lesion_store, run_cli, command):
    arguments = {
        "evaluate": [custom_run, "--store", lesion_store],
        "predict": [custom_run, lesion_store.parent / "data/images", "--out", "masks"],
        "train": ["--store", lesion_store, "--init", custom_run],
    }
    assert f"add --network {NETWORK}" in run_cli(command, *arguments[command], status=1).stderr
    assert not Path("imported").exists()


def test_custom_network_is_evaluated(custom_run, lesion_store):
    assert evaluate(custom_run, lesion_store, network=NETWORK).summary["jaccard"] > 0.6


def test_custom_network_predicts_masks(custom_run, source_directory):
    assert len(predict(custom_run, source_directory / "images", "masks", network=NETWORK).written) == 20


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("custom_net:create_tanh", "computes something else"),
        (lambda count: nn.Conv2d(count, 1, 1), r"not the network of .*run \(Error"),
    ],
    ids=["other activation", "other parameters"],
)
def test_changed_network_is_refused(custom_run, lesion_store, network, message):
    with pytest.raises(DermprepError, match=message):
        evaluate(custom_run, lesion_store, network=network)


@pytest.fixture
def interrupted_run(small_store):
    train_interrupted(small_store, "run", network=NETWORK, recipe=None, width=None, epochs=2)
    return "run"


def test_resume_is_refused_without_network_option(small_store, interrupted_run):
    with pytest.raises(DermprepError, match=f"add `network='{NETWORK}'`"):
        train(small_store, interrupted_run, resume=True)


def test_resume_finishes_with_network_option(small_store, interrupted_run):
    assert train(small_store, interrupted_run, network=NETWORK, resume=True).runs[0].is_finished


def test_segmentation_models_network_reloads_with_same_score(small_store):
    smp = pytest.importorskip("segmentation_models_pytorch")

    def create_linknet(channel_count):
        return smp.Linknet("tu-test_resnet", encoder_weights=None, in_channels=channel_count)

    (expected,) = train(small_store, "run", network=create_linknet, **ONE_EPOCH).scores
    assert evaluate("run", small_store, "validation", network=create_linknet).summary["jaccard"] == expected["jaccard"]


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("custom_net:absent", "Cannot load `network=`"),
        ("custom_net", "module:function"),
        (nn.Conv2d(10, 1, 1), "takes a function"),
        (lambda count: None, "must return a torch.nn.Module"),
        (lambda count: nn.Conv2d(3, 1, 1), r"fails on a batch of shape \(1, 10, 32, 32\)"),
        (lambda count: nn.Conv2d(count, 2, 1), r"not \(1, 2, 32, 32\)"),
        (lambda count: nn.Sequential(nn.Conv2d(count, 1, 1), nn.Sigmoid()), "must output logits"),
    ],
)
def test_invalid_network_is_refused_before_writing(small_store, network, message):
    with pytest.raises(DermprepError, match=message):
        train(small_store, "run", network=network, **ONE_EPOCH)
    assert not Path("run").exists()
