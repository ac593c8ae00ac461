import pytest
import torch

from dermprep.model.runs.run import Run
from dermprep.model.sharing import compression


@pytest.fixture
def run(clinic):
    return Run.from_directory(clinic.run)


def test_matrices_are_float16_and_vectors_float32(run):
    tensors = compression.compress_weights(run, run.load_network(), None).tensors
    assert (tensors["head.weight"].dtype, tensors["head.bias"].dtype) == (torch.float16, torch.float32)


def test_tensor_beyond_float16_range_stays_float32(run):
    network = run.load_network()
    network.shortcut.weight.data[0, 0] = 1e5
    tensors = compression.compress_weights(run, network, None).tensors
    assert (tensors["shortcut.weight"].dtype, tensors["shortcut.weight"].max()) == (torch.float32, 1e5)


def test_weights_stay_exact_if_rounding_changes_the_output(run, monkeypatch):
    monkeypatch.setattr(compression, "MAX_PROBABILITY_ERROR", 0)
    tensors = compression.compress_weights(run, run.load_network(), None).tensors
    torch.testing.assert_close(tensors, dict(run.load_network().state_dict()), rtol=0, atol=0)
