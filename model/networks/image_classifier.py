"""A timm encoder with a linear head, which classifies whole RGB images."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dermprep.model.data.scaling import resize_batch
from dermprep.model.devices import disable_tf32, get_memory_format
from dermprep.model.networks.encoder_spec import create_timm_model, get_pretrained_config, is_transformer
from dermprep.model.networks.unet import FIRST_LAYER_LR_RATIO, get_relative_depths

# Learning rate scales of the encoder's last layer. The head's is 1.
TRANSFORMER_LR_SCALE = 0.05
CONVOLUTIONAL_LR_SCALE = 0.4
FLIP_DIMS = ((), (-1,), (-2,), (-2, -1))  # the views of test-time augmentation


class ImageClassifier(nn.Module):
    """Maps normalized (N, 3, H, W) RGB to (N, output_count) logits. `weights` is as for `create_timm_model`.

    Images are resized to `input_size`, or to the nearest size that the encoder accepts.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: str, output_count: int, input_size: int, weights: str | None = None) -> None:
        super().__init__()
        config = get_pretrained_config(encoder)
        self.encoder = create_timm_model(encoder, weights, input_size, num_classes=0)
        self.is_transformer = is_transformer(encoder) or bool(config.fixed_input_size)
        self.input_size = config.input_size[-1] if config.fixed_input_size else input_size
        if is_transformer(encoder):
            patch_size = self.encoder.patch_embed.patch_size[0]
            self.input_size = round(input_size / patch_size) * patch_size
            self.encoder.set_input_size(self.input_size)  # ONNX cannot resample position embeddings as torch does
        self.head = nn.Linear(getattr(self.encoder, "head_hidden_size", self.encoder.num_features), output_count)
        # The encoder gets no gradient until the head has learned something, so noise cannot distort its features.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("mean", torch.tensor(config.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(config.std)[:, None, None])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.encoder(resize_batch(inputs, self.input_size)))

    def get_lr_scales(self) -> dict[nn.Parameter, float]:
        """Return the learning rate scale of each trainable parameter, with layer-wise decay in the encoder."""
        last_scale = TRANSFORMER_LR_SCALE if self.is_transformer else CONVOLUTIONAL_LR_SCALE
        depths = get_relative_depths(self.encoder)
        scales = {parameter: last_scale * FIRST_LAYER_LR_RATIO ** (1 - depth) for parameter, depth in depths.items()}
        return {parameter: scales.get(parameter, 1.0) for parameter in self.parameters() if parameter.requires_grad}

    def average_flips(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the embeddings of (N, 3, S, S) `rgb` in [0, 1], each averaged over four flips."""
        inputs = resize_batch((rgb - self.mean) / self.std, self.input_size)
        views = torch.cat([inputs.flip(dims) if dims else inputs for dims in FLIP_DIMS])
        embeddings = self.encoder(views.contiguous(memory_format=get_memory_format(rgb.device)))
        embeddings = embeddings.unflatten(0, (len(FLIP_DIMS), -1)).mean(dim=0)
        return self.head(embeddings), embeddings

    @torch.inference_mode()
    def predict_images(self, images: np.ndarray) -> Sequence[np.ndarray]:
        """Return the float32 results of `average_flips` for uint8 (N, 3, S, S) `images`."""
        device = self.mean.device
        with disable_tf32(device):
            return [tensor.cpu().numpy() for tensor in self.average_flips(torch.tensor(images, device=device) / 255)]
