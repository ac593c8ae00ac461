"""The encoder tensors that a shared run omits, and reading them from the encoder's published weights file.

Values are rounded to float16 before any use, so a float16 copy of the file has the same digest and gives equal masks.
"""

from collections.abc import Collection, Mapping
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from dermprep.model.networks.encoder_spec import check_safetensors_path, is_transformer
from dermprep.model.networks.weights import compute_tensors_digest
from dermprep.pipeline.errors import DermprepError

ENCODER_KEY_PREFIX = "encoder.model."  # of the timm model's tensors, in the state dict of a `PretrainedUNet`


class EncoderFile:
    """The floating-point tensors of the safetensors file `path`, by their key in the timm model."""

    def __init__(self, path: str) -> None:
        check_safetensors_path(path)
        try:
            tensors = safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise DermprepError(f"{path} is damaged ({error}). Download it again.") from error
        self.tensors = {key: tensor.half() for key, tensor in tensors.items() if tensor.is_floating_point()}

    def compute_digest(self, keys: Collection[str]) -> str:
        """Digest those of `keys` that the file has, before any resampling, whose result depends on the CPU."""
        return compute_tensors_digest({key: tensor for key, tensor in self.tensors.items() if key in keys})

    def convert_for_model(self, name: str, model: Any) -> Mapping[str, Tensor]:
        """Return the tensors as timm loads them into its `model` called `name`: with resampled position embeddings."""
        from timm.models.vision_transformer import checkpoint_filter_fn

        tensors = {key: tensor.float() for key, tensor in self.tensors.items()}
        converted = checkpoint_filter_fn(tensors, model) if is_transformer(name) else tensors
        return {key: tensor for key, tensor in converted.items() if key in tensors}
