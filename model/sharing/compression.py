"""Reducing a run's weights file: float16 values, and no encoder tensor that training left unchanged."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dermprep.model.networks.encoder_file import ENCODER_KEY_PREFIX, EncoderFile
from dermprep.model.networks.registry import run_probe
from dermprep.model.runs.records import OmittedEncoder
from dermprep.model.runs.run import Run
from dermprep.pipeline.progress import logger

MAX_RELATIVE_ERROR = 1e-3  # of a tensor's norm. Rounding a normal number to float16 gives at most half of this
MAX_ABSOLUTE_ERROR = 2**-24  # the spacing of subnormal float16 numbers
MAX_PROBABILITY_ERROR = 0.02  # at any pixel of the probe input


class CompressedWeights(NamedTuple):
    """The tensors to store, and the record of those that are omitted."""

    tensors: Mapping[str, Tensor]
    omitted_encoder: OmittedEncoder | None


def compress_weights(run: Run, network: nn.Module, encoder_file: EncoderFile | None) -> CompressedWeights:
    """Compress the weights of `network`, which is that of `run`, and load the result into it.

    The weights stay as they are if the rounding would change its output.
    """
    recipe = run.configuration.recipe
    original = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    unchanged = {}
    omitted_encoder = None
    if encoder_file:
        published = encoder_file.convert_for_model(recipe.encoder, network.get_submodule(ENCODER_KEY_PREFIX[:-1]))
        keys = [
            key
            for key, tensor in published.items()
            if _is_unchanged(original.get(ENCODER_KEY_PREFIX + key), tensor, encoder_file.tensors[key])
        ]
        unchanged = {ENCODER_KEY_PREFIX + key: published[key] for key in keys}
        omitted_encoder = OmittedEncoder(tuple(keys), encoder_file.compute_digest(keys)) if keys else None
    tensors = {key: _round_if_safe(tensor) for key, tensor in original.items() if key not in unchanged}

    def compute_probabilities(weights: Mapping[str, Tensor]) -> Tensor:
        run.load_weights(network, weights)
        with torch.no_grad():
            return run_probe(network, len(run.configuration.scaling.channel_names), recipe.input_size).sigmoid()

    error = float((compute_probabilities(original) - compute_probabilities(tensors | unchanged)).abs().max())
    if error <= MAX_PROBABILITY_ERROR:
        return CompressedWeights(tensors, omitted_encoder)
    logger.warning(f"All weights of {run.name} stay in float32, because float16 changes a probability by {error:.2g}.")
    run.load_weights(network, original)
    return CompressedWeights(original, None)


def _is_unchanged(tensor: Tensor | None, published: Tensor, stored: Tensor) -> bool:
    """`published` is the file's `stored` tensor as timm loads it. If that resampled it, the rounding differs."""
    if tensor is None or tensor.shape != published.shape or not _is_close(published, tensor):
        return False
    return stored.shape != tensor.shape or torch.equal(stored, tensor.half())


def _round_if_safe(tensor: Tensor) -> Tensor:
    """Vectors keep their precision: they are small, and include the statistics of batch normalization."""
    is_safe = tensor.is_floating_point() and tensor.ndim > 1 and _is_close(tensor.half().float(), tensor)
    return tensor.half() if is_safe else tensor


def _is_close(approximation: Tensor, tensor: Tensor) -> bool:
    """Return whether `approximation` differs from `tensor` by no more than rounding to float16 explains."""
    tolerance = MAX_RELATIVE_ERROR * tensor.norm() + MAX_ABSOLUTE_ERROR * tensor.numel() ** 0.5
    return bool((approximation - tensor).norm() <= tolerance)
