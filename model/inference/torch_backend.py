"""Inference with torch: ensembles of runs and test-time augmentation, from stored values to probabilities."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from dermprep.model.data.scaling import resize_batch, stack_channels
from dermprep.model.data.stores import are_classes_compatible
from dermprep.model.devices import disable_tf32, get_memory_format, to_device
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE, Segmenter, SegmenterSpec
from dermprep.model.networks import NetworkLike
from dermprep.model.networks.registry import NetworkFactory, convert_to_binary_logits
from dermprep.model.networks.unet import PretrainedUNet
from dermprep.model.runs.postprocessing import merge_post_processing
from dermprep.model.runs.records import Configuration
from dermprep.model.runs.run import Run
from dermprep.pipeline.errors import DermprepError

_FLIP_AXES: tuple[tuple[int, ...], ...] = ((), (-1, -2), (-1,), (-2,))  # of each test-time augmentation view
_GPU_LOCK = threading.Lock()  # MPS is not thread-safe, and CUDA's precision is a process-wide setting


class EnsembleMember(nn.Module):
    """One network with its input normalization, and test-time augmentation if `averages_flips` is true.

    With `has_box_output`, the network's output for box prompts is the last map.
    """

    def __init__(
        self, configuration: Configuration, network: nn.Module, averages_flips: bool, has_box_output: bool = False
    ) -> None:
        super().__init__()
        self.has_box_output = has_box_output
        self.configuration = configuration
        self.network = network
        self.flip_axes = _FLIP_AXES[: configuration.recipe.tta_view_count if averages_flips else 1]

    def forward(self, values: Tensor) -> Tensor:
        """Map (N, C, S, S) stored values to (N, maps, I, I) probabilities, where I is the network's input size."""
        inputs = resize_batch(self.configuration.scaling(values), self.configuration.recipe.input_size)
        views = torch.cat([_flip_tensor(inputs, axes) for axes in self.flip_axes])
        logits = self.network(views.contiguous(memory_format=get_memory_format(values.device)))
        outputs = convert_to_binary_logits(logits, self.configuration.recipe).sigmoid()
        outputs = outputs.unflatten(0, (len(self.flip_axes), -1))
        maps = torch.stack([_flip_tensor(outputs[i], axes) for i, axes in enumerate(self.flip_axes)]).mean(dim=0)
        masks = maps[:, : self.configuration.recipe.mask_output_count]
        if self.configuration.recipe.style_count > 1:  # the minimum, mean and maximum give nested masks
            masks = torch.stack([masks.amin(dim=1), masks.mean(dim=1), masks.amax(dim=1)], dim=1)
        return torch.cat([masks, maps[:, -1:]], dim=1) if self.has_box_output else masks


class TorchBackend:
    """A `Backend` that averages `members`. It uses full precision, so that masks do not depend on the `device`."""

    def __init__(self, members: Sequence[EnsembleMember], device: torch.device) -> None:
        self.members = [to_device(member, device).eval() for member in members]
        self.device = device

    @torch.inference_mode()
    def __call__(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        member_maps = []
        for member in self.members:
            values = stack_channels({name: arrays[name] for name in member.configuration.channels})
            with nullcontext() if self.device.type == "cpu" else _GPU_LOCK, disable_tf32(self.device):
                maps = member(values.to(self.device)).cpu()
            member_maps.append(resize_batch(maps, values.shape[-1]))
        return average_maps(member_maps).contiguous().numpy()


def create_segmenter(
    runs: Sequence[Run], device: torch.device, outline: str = DEFAULT_OUTLINE, factory: NetworkFactory | None = None
) -> Segmenter:
    """Return a segmenter for stored samples. The caller checks that their preprocessing matches that of `runs`."""
    spec = create_spec(runs).select_outline(outline)
    return Segmenter(spec, TorchBackend(load_members(runs, spec, factory), device))


def create_spec(runs: Sequence[Run], flips: bool | None = None) -> SegmenterSpec:
    """Return the spec of the ensemble of `runs`. `flips` overrides each run's test-time augmentation setting."""
    configurations = [run.configuration for run in runs]
    spec = SegmenterSpec(
        channels=tuple(dict.fromkeys(name for configuration in configurations for name in configuration.channels)),
        parameters=configurations[0].parameters,
        outputs={name: output for configuration in configurations for name, output in configuration.outputs.items()},
        has_styles=any(configuration.recipe.style_count > 1 for configuration in configurations),
        has_box_output=all(configuration.recipe.has_box_output for configuration in configurations),
        post_processing=merge_post_processing([run.post_processing for run in runs]),
        members=[(run.get_weights_digest(), run.post_processing.flips if flips is None else flips) for run in runs],
    )
    for run in runs:
        differences = spec.preprocessing.list_differences(run.configuration.preprocessing, run.configuration.channels)
        if not are_classes_compatible(spec.parameters.target_classes, run.configuration.parameters.target_classes):
            differences.append("it has other mask classes")
        if differences:
            raise DermprepError(
                f"The preprocessing of {run.directory} differs from that of the other runs: {'; '.join(differences)}. "
                "They cannot form an ensemble."
            )
    return spec


def load_members(runs: Sequence[Run], spec: SegmenterSpec, factory: NetworkFactory | None) -> list[EnsembleMember]:
    """Load the weights of each of `runs`. `factory` creates the network of a run that has a custom one."""
    pairs = zip(runs, spec.members, strict=True)
    members = [
        EnsembleMember(run.configuration, run.load_network(factory), averages_flips, spec.has_box_output)
        for run, (_, averages_flips) in pairs
    ]
    for member in members:
        if isinstance(member.network, PretrainedUNet):
            member.network.encoder.merge_adapters()
    return members


def require_network_used(runs: Sequence[Run], network: NetworkLike) -> None:
    """Raise if `network` is given, and none of `runs` has a custom network."""
    if network is not None and not any(run.configuration.recipe.has_custom_network for run in runs):
        raise DermprepError(f"`network=` has no effect: {runs[0].directory} was trained with a built-in network.")


def average_maps(member_maps: Sequence[Tensor]) -> Tensor:
    """Return the mean of (N, maps, S, S) tensors. A member with one map is broadcast to every mask style."""
    return torch.stack(torch.broadcast_tensors(*member_maps)).mean(dim=0)


def _flip_tensor(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tensor.flip(axes) if axes else tensor
