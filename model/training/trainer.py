"""One optimization step: the optimizers that a recipe can name, and replay from a CUDA graph."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dermprep.model.data.scaling import resize_batch
from dermprep.model.devices import enable_mixed_precision, get_memory_format, get_training_dtype, to_device
from dermprep.model.recipes import Recipe
from dermprep.model.training.batches import Batch
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.tasks import SegmentationTask, Task

LR_WARMUP_FRACTION = 0.08  # of a schedule's steps
GRAPH_WARMUP_STEP_COUNT = 3  # eager calls before capture, in which cuDNN chooses its kernels

StepFunction = Callable[..., Sequence[Tensor]]
ParameterGroups = list[dict[str, Any]]


class Trainer:
    """A network with its optimizer and gradient scaler, on `device`. `task` defaults to segmentation."""

    def __init__(
        self, network: nn.Module, recipe: Recipe, device: torch.device, group: ProcessGroup, task: Task | None = None
    ) -> None:
        self.recipe = recipe
        self.task = task or SegmentationTask(recipe)
        self.device = device
        self.network = to_device(network, device)
        self.parallel_network = group.wrap_network(self.network, device)
        self.optimizer_spec = OPTIMIZERS[recipe.optimizer]
        self.scaler = torch.amp.GradScaler(device.type, enabled=get_training_dtype(device) == torch.float16)
        self.learning_rate = 0.0  # at the latest step
        lr_scales = self.task.get_lr_scales(network)
        self.trainable_parameters = list(lr_scales)
        self.optimizer = self.optimizer_spec.create(_group_parameters(lr_scales, self.optimizer_spec.weight_decay))
        self.forward_backward: StepFunction = self._compute_gradients
        # The scaler and other processes need the host at each step.
        if device.type == "cuda" and group.size == 1 and self.task.supports_cuda_graph and not self.scaler.is_enabled():
            self.forward_backward = CudaGraphStep(self._compute_gradients)

    def train_step(self, batch: Batch, schedule_fraction: float, lr_multiplier: float = 1.0) -> Tensor:
        """Update the weights from `batch`, and return the loss on the device, without synchronizing.

        Parameters
        ----------
        schedule_fraction
            The elapsed fraction of the learning rate schedule.
        lr_multiplier
            Multiplies each layer's learning rate scale, up to a scale of 1.
        """
        self.learning_rate = self.recipe.learning_rate * self.optimizer_spec.schedule(schedule_fraction)
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate * min(group["lr_scale"] * lr_multiplier, 1)
        batch = batch._replace(inputs=batch.inputs.contiguous(memory_format=get_memory_format(self.device)))
        loss, *gradients = self.forward_backward(*batch)
        for parameter, gradient in zip(self.trainable_parameters, gradients, strict=True):
            parameter.grad = gradient  # each captured graph has separate gradient tensors
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    @torch.no_grad()
    def compute_logits(self, inputs: Tensor, size: int) -> Tensor:
        """Return the float32 logits for `inputs`, resized to `size`."""
        inputs = resize_batch(inputs, size).contiguous(memory_format=get_memory_format(self.device))
        with enable_mixed_precision(self.device):
            return self.network(inputs).float()

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors for a checkpoint, with keys under ``optimizer/``, ``scaler/`` and ``network/``."""
        entries = self.optimizer.state_dict()["state"]
        state = {f"optimizer/{index}/{key}": value for index, entry in entries.items() for key, value in entry.items()}
        state |= {f"scaler/{key}": torch.tensor(value) for key, value in self.scaler.state_dict().items()}
        return state | {f"network/{key}": value for key, value in self.network.state_dict().items()}

    def restore_optimizer(self, state: dict[str, Tensor]) -> None:
        """Restore the optimizer and the scaler from the result of `get_state`. The caller loads the network."""
        entries: dict[int, dict[str, Tensor]] = defaultdict(dict)
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for name, value in extract_substate(state, "optimizer").items():
            index, key = name.split("/")
            # A fused optimizer ignores strides, so a moment must have the memory format of its parameter.
            restored = torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value.clone()
            entries[int(index)][key] = restored
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": entries})
        if scaler_state := extract_substate(state, "scaler"):
            self.scaler.load_state_dict({key: value.item() for key, value in scaler_state.items()})

    def _compute_gradients(self, *fields: Tensor | None) -> list[Any]:
        """Return the loss for the `fields` of a `Batch`, followed by the gradient of each of `trainable_parameters`."""
        batch = Batch._make(fields)
        with enable_mixed_precision(self.device):
            logits = self.parallel_network(batch.inputs)
        losses = self.task.compute_losses(logits.float(), batch)
        self.optimizer.zero_grad()
        self.scaler.scale(torch.stack(losses).sum()).backward()
        if self.optimizer_spec.max_gradient_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.trainable_parameters, self.optimizer_spec.max_gradient_norm)
        return [losses[-1].detach(), *(parameter.grad for parameter in self.trainable_parameters)]


def extract_substate(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the items of `state` whose keys start with ``prefix/``, with that part removed."""
    return {key.removeprefix(f"{prefix}/"): value for key, value in state.items() if key.startswith(f"{prefix}/")}


class CudaGraphStep:
    """Replays `function` from one CUDA graph for each input shape, instead of launching a thousand small kernels.

    `function` maps tensors or None to tensors, and must not synchronize or branch on their values. The tensors that a
    call returns are overwritten by the next call.
    """

    def __init__(self, function: StepFunction) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.call_counts: Counter[object] = Counter()
        self.graphs: dict[object, _CapturedGraph] = {}

    def __call__(self, *inputs: Tensor | None) -> Sequence[Tensor]:
        shapes = tuple(None if tensor is None else tensor.shape for tensor in inputs)
        self.call_counts[shapes] += 1
        if self.call_counts[shapes] <= GRAPH_WARMUP_STEP_COUNT:
            return self._run_warmup(inputs)
        if shapes not in self.graphs:
            self.graphs[shapes] = _CapturedGraph(self.function, inputs, self.stream)
        return self.graphs[shapes].replay_with_inputs(inputs)

    def _run_warmup(self, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Run eagerly on the capture stream, so that the CUDA libraries allocate their workspaces for it."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs


class _CapturedGraph:
    def __init__(self, function: StepFunction, inputs: Sequence[Tensor | None], stream: torch.cuda.Stream) -> None:
        self.static_inputs = [None if tensor is None else tensor.clone() for tensor in inputs]
        self.graph = torch.cuda.CUDAGraph()
        # Other threads keep pinning batches during the capture.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.static_outputs = function(*self.static_inputs)

    def replay_with_inputs(self, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
            if static_input is not None and tensor is not None:
                static_input.copy_(tensor)
        self.graph.replay()
        return self.static_outputs


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """An optimizer with its schedule and regularization."""

    create: Callable[[ParameterGroups], torch.optim.Optimizer]
    schedule: Callable[[float], float]  # from the elapsed fraction to a multiplier of the learning rate
    weight_decay: float = 0.0  # not applied to biases or normalization layers
    max_gradient_norm: float | None = None


def _group_parameters(lr_scales: dict[nn.Parameter, float], weight_decay: float) -> ParameterGroups:
    """Checkpoints store optimizer state by index within these groups, so their order is part of the run format."""
    groups = defaultdict(list)
    for parameter, lr_scale in lr_scales.items():
        groups[lr_scale, weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    return [{"params": params, "lr_scale": scale, "weight_decay": decay} for (scale, decay), params in groups.items()]


def _create_adamw(groups: ParameterGroups) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, fused=True)


def _create_sgd(groups: ParameterGroups) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(groups, momentum=0.9, fused=True)
    # Fused SGD leaves its momentum uninitialized if the gradient scaler skips the first step.
    for group in groups:
        for parameter in group["params"]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _compute_warmup_cosine(fraction: float) -> float:
    """Rise linearly to 1 at `LR_WARMUP_FRACTION`, then follow a cosine to 0 (Loshchilov and Hutter 2017)."""
    decay = (1 + math.cos(math.pi * max(fraction - LR_WARMUP_FRACTION, 0) / (1 - LR_WARMUP_FRACTION))) / 2
    return min(fraction / LR_WARMUP_FRACTION, decay)


OPTIMIZERS = {
    "adamw": OptimizerSpec(
        create=_create_adamw, schedule=_compute_warmup_cosine, weight_decay=0.02, max_gradient_norm=1.0
    ),
    "sgd": OptimizerSpec(create=_create_sgd, schedule=lambda fraction: 1.0),
}
