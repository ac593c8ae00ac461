from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from dermprep.model.networks.unet import UNet
from dermprep.model.recipes import get_recipe
from dermprep.model.training.batches import Batch
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.losses import reduce_style_losses
from dermprep.model.training.trainer import GRAPH_WARMUP_STEP_COUNT, CudaGraphStep, Trainer


@pytest.mark.parametrize(
    ("mask_value", "expected"), [(1.0, [False, False, True]), (0.0, [True] * 3)], ids=["lesion", "empty"]
)
def test_mask_trains_its_style_unless_empty(mask_value, expected):
    losses = torch.ones(2, 3, requires_grad=True)
    masks = torch.tensor([mask_value, 1 - mask_value]).view(2, 1, 1, 1)
    reduce_style_losses(losses, masks, torch.tensor([2, 0])).backward()
    assert (losses.grad[0] > 0).tolist() == expected


def train_with_loss_scales(scales):
    """Return the flattened weights after one SGD step with each gradient scale in `scales`."""
    torch.manual_seed(0)
    network = UNet(1, 1).eval()
    trainer = Trainer(network, get_recipe("paper"), torch.device("cpu"), ProcessGroup())
    for scale in scales:
        trainer.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trainer.train_step(Batch(torch.ones(2, 1, 32, 32), torch.ones(2, 1, 32, 32), torch.zeros(2, dtype=int)), 0)
    return torch.nn.utils.parameters_to_vector([weight.contiguous() for weight in network.parameters()])


def test_skipped_first_step_does_not_corrupt_sgd_momentum():
    torch.use_deterministic_algorithms(True)  # fills uninitialized memory with NaN
    try:
        assert torch.equal(train_with_loss_scales([torch.inf, 1]), train_with_loss_scales([1]))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def graph_step(monkeypatch):
    """A `CudaGraphStep` that doubles a CPU tensor, and the batch size of each call of its Python function.

    As on CUDA, a captured graph computes only when it is replayed, and on the tensors that it was captured with.
    """
    batch_sizes = []
    capturing_graphs = []

    def double_tensor(tensor):
        batch_sizes.append(len(tensor))
        if not capturing_graphs:
            return [tensor * 2]
        output = torch.full_like(tensor, -1)
        capturing_graphs.pop().replay = lambda: torch.mul(tensor, 2, out=output)
        return [output]

    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: nullcontext(capturing_graphs.append(graph)))
    return CudaGraphStep(double_tensor), batch_sizes


def generate_tensors_of_two_shapes():
    return [torch.full((2 + step % 2,), step) for step in range(20)]


def test_graph_replay_uses_current_inputs(graph_step):
    step, _ = graph_step
    for tensor in generate_tensors_of_two_shapes():
        assert torch.equal(step(tensor)[0], tensor * 2)


def test_each_shape_is_captured_once_after_warmup(graph_step):
    step, batch_sizes = graph_step
    for tensor in generate_tensors_of_two_shapes():
        step(tensor)
    assert batch_sizes == [2, 3] * (GRAPH_WARMUP_STEP_COUNT + 1)
