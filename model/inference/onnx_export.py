"""Writing a run or an ensemble as one ONNX file, from input channels to probabilities."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from dermprep import __version__
from dermprep.model.data.scaling import resize_batch
from dermprep.model.inference.onnx_backend import (
    DIGEST_LENGTH,
    DIGEST_MARKER,
    EXPORT_FORMAT_VERSION,
    MAPS_OUTPUT_NAME,
    SPEC_METADATA_KEY,
    OnnxBackend,
    embed_digest,
)
from dermprep.model.inference.segmenter import SegmenterSpec
from dermprep.model.inference.torch_backend import (
    EnsembleMember,
    TorchBackend,
    average_maps,
    create_spec,
    load_members,
    require_network_used,
)
from dermprep.model.inference.training_sets import register_training_sets
from dermprep.model.networks import NetworkLike
from dermprep.model.networks.registry import resolve_network_factory
from dermprep.model.runs.postprocessing import OUTLINE_STYLES
from dermprep.model.runs.records import PUBLIC_PARAMETER_NAMES, list_public_outputs
from dermprep.model.runs.run import open_runs
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.outputs.registry import get_scale
from dermprep.pipeline.outputs.spec import PAD
from dermprep.pipeline.provenance.outputs import write_output

OUTPUT_NAMES = ("probabilities", "mask", MAPS_OUTPUT_NAME)
OPSET_VERSION = 20  # the first with GELU as one operator
MAX_PROBABILITY_ERROR = 2e-3  # between ONNX Runtime and torch


def export_runs(
    runs: StrPath | Sequence[StrPath],
    out: StrPath,
    outline: str,
    flips: bool | None,
    second_pass: bool | None,
    weights: StrPath | None,
    network: NetworkLike,
    overwrite: bool,
) -> Path:
    """Write `runs` to the file `out`. The parameters are those of `export`."""
    loaded_runs = open_runs(runs, weights)
    require_network_used(loaded_runs, network)
    spec = create_spec(loaded_runs, flips).select_outline(outline).select_second_pass(second_pass)
    members = load_members(loaded_runs, spec, resolve_network_factory(network))
    example_batch = _create_example_batch(spec, 3)
    expected_maps = TorchBackend(members, torch.device("cpu"))(example_batch)
    channels = {name: torch.from_numpy(values).float() for name, values in _create_example_batch(spec, 2).items()}
    module = ExportModule(members, spec)
    content = serialize_module(module, channels, OUTPUT_NAMES, SPEC_METADATA_KEY, _create_metadata(spec))
    check_export_error(OnnxBackend(content, 0)(example_batch), expected_maps)
    write_output(out, content, "export", overwrite=overwrite, model_id=spec.model_id)
    # Each `outline` and `second_pass` of `load` has its own model id.
    for name, has_second_pass in product(OUTLINE_STYLES if spec.has_styles else [outline], (False, True)):
        register_training_sets(spec.select_outline(name).select_second_pass(has_second_pass).model_id, loaded_runs)
    return Path(out)


class ExportModule(nn.Module):
    """The module that is traced. Each input is a channel from `compute_channels`, with a leading batch axis."""

    def __init__(self, members: Sequence[EnsembleMember], spec: SegmenterSpec) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.member_channels = [member.configuration.channels for member in members]
        self.spec = spec
        for member in members:
            if fix_input_size := getattr(member.network, "fix_input_size", None):
                fix_input_size(member.configuration.recipe.input_size)

    def forward(self, channels: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tensors of `OUTPUT_NAMES`."""
        size = self.spec.parameters.size
        post_processing = self.spec.post_processing
        tensors = [values if values.ndim == 4 else values[:, None] for values in channels]
        inputs = dict(zip(self.spec.channels, tensors, strict=True))
        member_maps = []
        for member, names in zip(self.members, self.member_channels, strict=True):
            member_maps.append(resize_batch(member(torch.cat([inputs[name] for name in names], dim=1)), size))
        maps = average_maps(member_maps)
        classes = self.spec.parameters.target_classes
        if len(classes.names) > 1:
            if classes.overlap:
                return maps, maps > post_processing.threshold, maps
            is_best = maps.argmax(dim=1, keepdim=True) == torch.arange(len(classes.names))[:, None, None]
            return maps, is_best & (maps.sum(dim=1, keepdim=True) > post_processing.threshold), maps
        style_maps = maps[:, :-1] if self.spec.has_box_output else maps
        style_weights = torch.from_numpy(post_processing.get_style_weights(style_maps.shape[1]))
        probabilities = (style_weights[:, None, None] * style_maps).sum(dim=1)
        return probabilities, probabilities > post_processing.threshold, maps


def _create_example_batch(spec: SegmenterSpec, batch_size: int) -> Mapping[str, np.ndarray]:
    """Return stored values of a dark, noisy disk for each channel, without running any channel's code."""
    size = spec.parameters.size
    y, x = np.ogrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    disk = np.where(x**2 + y**2 < 0.3, 0.3, 0.7)
    rng = np.random.default_rng(0)
    batch = {}
    for name in spec.channels:
        array_spec = spec.outputs[name]
        values = disk + rng.uniform(-0.1, 0.1, (batch_size, *array_spec.shape))
        if spec.parameters.aspect == PAD:
            values[..., : size // 8, :] = 0
        batch[name] = (values * get_scale(name).divisor).astype(array_spec.dtype)
    return batch


def _create_metadata(spec: SegmenterSpec) -> Mapping[str, object]:
    fields = {"format_version": EXPORT_FORMAT_VERSION, **msgspec.to_builtins(spec)}
    parameters = fields["parameters"]
    fields["parameters"] = {key: parameters[key] for key in PUBLIC_PARAMETER_NAMES}
    fields["outputs"] = {name: fields["outputs"][name] for name in list_public_outputs(spec.outputs, spec.channels)}
    return fields


def check_export_error(actual: np.ndarray, expected: np.ndarray) -> None:
    """Raise unless the `actual` probabilities of ONNX Runtime are close to the `expected` ones of torch."""
    error = np.abs(actual - expected).max()
    if not error <= MAX_PROBABILITY_ERROR:
        raise DermprepError(
            f"The ONNX probabilities differ from torch's by {error:.2g}, over the limit of {MAX_PROBABILITY_ERROR}. "
            "Nothing was written."
        )


def serialize_module(
    module: nn.Module,
    example_inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    metadata_key: str,
    metadata: Mapping[str, object],
) -> bytes:
    """Return the ONNX file of `module`, which takes a list of tensors, with `metadata` as JSON and its digest."""
    batch_dimension = torch.export.Dim("images")
    try:
        with _suppress_exporter_warnings(), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (list(example_inputs.values()),),
                input_names=list(example_inputs),
                output_names=output_names,
                dynamic_shapes=([{0: batch_dimension}] * len(example_inputs),),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DermprepError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # node metadata has stack traces with local paths
        node.ClearField("metadata_props")
    model.metadata_props.add(key=metadata_key, value=msgspec.json.encode({**metadata, "dermprep_version": __version__}))
    model.metadata_props.add(key="digest", value=DIGEST_MARKER + b"0" * DIGEST_LENGTH)
    return embed_digest(model.SerializeToString())


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns of each torchvision operator that it skips, and of its internal deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
