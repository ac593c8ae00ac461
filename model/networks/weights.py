"""Safetensors files with a digest of their values in the metadata. The format itself has no checksum."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import write_atomically
from dermprep.pipeline.hashing import compute_digest, compute_value_digest

DIGEST_KEY = "dermprep_digest"
_ZEROED_BLOCK = bytes(4000)  # a 4096-byte disk block, minus what may overlap the file's header


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write `tensors` to `path` atomically, and return their digest."""
    # The format refuses tensors that share memory, as tied weights do.
    copies = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
    digest = compute_tensors_digest(copies)
    write_atomically(path, safetensors.torch.save(copies, {DIGEST_KEY: digest}), sync=True)
    return digest


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Read the tensors in `path`. Raises if the file is damaged."""
    try:
        tensors = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        cause = str(error)
    else:
        expected_digest = read_stored_digest(path)
        is_intact = expected_digest == compute_tensors_digest(tensors) if expected_digest else _is_plausible(tensors)
        if is_intact:
            return tensors
        cause = "its values are not the ones that were saved"
    raise DermprepError(f"{path} is damaged ({cause}). Restore it, or train again.")


def read_stored_digest(path: Path) -> str:
    """Return the digest in the metadata of `path`, or "" if it has none."""
    with safetensors.safe_open(path, "pt") as file:
        return (file.metadata() or {}).get(DIGEST_KEY, "")


def compute_tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """Digest the keys, shapes and values of contiguous `tensors`."""
    return compute_value_digest(
        [(key, list(tensors[key].shape), compute_digest(_view_bytes(tensors[key]))) for key in sorted(tensors)]
    )


def _is_plausible(tensors: Mapping[str, Tensor]) -> bool:
    """Check a file without a digest: trained weights are finite, and no layer overlaps a zeroed disk block.

    A block may span several small tensors, which the file stores in order of name.
    """
    weights = {key: tensors[key] for key in sorted(tensors) if tensors[key].is_floating_point()}
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith(("optimizer/", "scaler/"))}
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        return False
    content = b"".join(_view_bytes(tensor) for tensor in weights.values())
    margin = len(_ZEROED_BLOCK) - 16  # so that a match covers at least 16 bytes of the tensor
    start = 0
    for key, tensor in weights.items():
        end = start + tensor.nbytes
        is_layer = key.endswith("weight") and tensor.ndim > 1
        if is_layer and content.find(_ZEROED_BLOCK, max(start - margin, 0), end + margin) >= 0:
            return False
        start = end
    return True


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
