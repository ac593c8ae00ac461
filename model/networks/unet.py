"""The built-in U-Nets, with padded convolutions and batch normalization.

Each maps (N, C, H, W) inputs to (N, outputs, H, W) logits, with H and W multiples of 32. The names of their submodules
are keys of stored weights.

References
----------
Ronneberger, Fischer and Brox, "U-Net: Convolutional Networks for Biomedical Image Segmentation", MICCAI 2015.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from dermprep.model.data.scaling import find_rgb_slice
from dermprep.model.networks.adapters import LowRankAdapter
from dermprep.model.networks.encoder_spec import (
    TRANSFORMER_INPUT_SIZE,
    check_safetensors_path,
    create_timm_model,
    is_transformer,
    select_block_indices,
)
from dermprep.model.networks.weights import load_tensors
from dermprep.model.recipes import BOX_CROP_SCALE, Recipe
from dermprep.pipeline.errors import DermprepError

LEVEL_COUNT = 5
FROZEN_FRACTION = 0.25  # of the encoder's depth, from its input
# Learning rate scales of the encoder's last layer, and the ratio of the first layer's to that.
TRANSFORMER_LR_SCALE = 0.02
CONVOLUTIONAL_LR_SCALE = 0.13
FIRST_LAYER_LR_RATIO = 0.17
ADAPTER_LR_SCALE = 0.25
MAX_LOGIT_CORRECTION = 1.0  # of a `ChannelRefiner`
_WEIGHTS_REMEDY = "Pass a local .safetensors file as `weights=`, or train without one with `recipe='scratch'`."


class UNet(nn.Module):
    """A plain U-Net. `width` is the filter count at full resolution, and doubles at each of four poolings."""

    def __init__(self, in_channels: int, width: int, out_channels: int = 1) -> None:
        super().__init__()
        widths = [width << level for level in range(LEVEL_COUNT)]
        self.down = nn.ModuleList(_create_double_conv_block(*pair) for pair in pairwise([in_channels, *widths]))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in pairwise(widths[::-1]))
        self.up = nn.ModuleList(_create_double_conv_block(*pair) for pair in pairwise(widths[::-1]))
        self.head = nn.Conv2d(width, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for upsample, block, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, upsample(x)], dim=1))
        return self.head(x)


class PretrainedUNet(nn.Module):
    """A U-Net whose deepest level is a pretrained timm encoder.

    The encoder gets only RGB, as in pretraining, or else a learned projection to three channels. The U-Net's fine
    levels get all channels, unless the recipe gives those other than RGB to a `ChannelRefiner`. In training mode, the
    unrefined logits then precede the refined ones along dimension 1. `weights` is as for `create_timm_model`.
    """

    def __init__(self, channel_names: Sequence[str], recipe: Recipe, weights: str | None) -> None:
        super().__init__()
        in_channels = len(channel_names)
        self.encoder = PretrainedEncoder(recipe.encoder, weights, recipe.trains_depthwise, recipe.adapter_rank)
        self.rgb_slice = find_rgb_slice(channel_names)
        self.false_colour = None if self.rgb_slice else nn.Conv2d(in_channels, 3, 1)
        self.lateral = nn.ModuleList(nn.Conv2d(count, 128, 1, bias=False) for count in self.encoder.out_channels)
        self.deepest = nn.Sequential(nn.BatchNorm2d(128), nn.ReLU(True), _create_conv_block(128, 64))
        has_refiner = recipe.refines_with_channels and self.rgb_slice and in_channels > 3
        stem = nn.Sequential(
            _create_conv_block(3 if has_refiner else in_channels, 16, 2),
            _create_conv_block(16, 32, 2),
            _create_conv_block(32, 32),
        )
        self.down = nn.ModuleList([stem, _create_conv_block(32, 48, 2)])
        self.up = nn.ModuleList([_create_conv_block(48 + 64, 48), _create_conv_block(32 + 48, 32)])
        self.head = nn.Conv2d(32, recipe.mask_output_count, 3, padding=1)
        self.shortcut = nn.Conv2d(64, recipe.mask_output_count, 1)
        self.box_head = BoxHead(64, 32) if recipe.has_box_output else None
        self.refiner = ChannelRefiner(in_channels, 32, recipe.output_count) if has_refiner else None

    def forward(self, x: Tensor) -> Tensor:
        rgb = self.false_colour(x) if self.false_colour else x[:, self.rgb_slice]
        features = self.encoder(rgb)
        levels = (lateral(feature) for lateral, feature in zip(self.lateral, features, strict=True))
        y = bottleneck = self.deepest(sum(_resize_bilinear(level, features[0].shape[-2:]) for level in levels))
        quarter_scale = self.down[0](rgb if self.refiner else x)
        for block, skip in zip(self.up, (self.down[1](quarter_scale), quarter_scale), strict=True):
            y = block(torch.cat([skip, _resize_bilinear(y, skip.shape[-2:])], dim=1))
        logits = self.head(y).float() + _resize_bilinear(self.shortcut(bottleneck), y.shape[-2:])
        if self.box_head:
            logits = torch.cat([logits, self.box_head(bottleneck, y)], dim=1)
        if self.refiner:
            refined = self.refiner(x, y, logits)
            logits = torch.cat([logits, refined], dim=1) if self.training else refined
        return _resize_bilinear(logits, x.shape[-2:])

    def fix_input_size(self, size: int) -> None:
        """Resample a transformer's position embeddings for `size` in place. ONNX cannot resample them as torch does."""
        patch_size = self.encoder.patch_size
        if patch_size > 1:
            self.encoder.model.set_input_size(round(size / patch_size) * patch_size)

    def get_lr_scales(self) -> dict[nn.Parameter, float]:
        """Return the learning rate scale of each trainable parameter, with layer-wise decay in the encoder."""
        # timm's `param_groups_layer_decay` can match these scales to within 12% (ViT-S) or 17% (ConvNeXt-Atto), but it
        # forms other groups. A checkpoint stores optimizer state by index within the groups, and 46 of 130 or 54 of 75
        # encoder tensors would change index, so an interrupted run could not resume.
        last_scale = TRANSFORMER_LR_SCALE if self.encoder.patch_size > 1 else CONVOLUTIONAL_LR_SCALE
        depths = get_relative_depths(self.encoder.model)
        scales = {parameter: last_scale * FIRST_LAYER_LR_RATIO ** (1 - depth) for parameter, depth in depths.items()}
        scales |= dict.fromkeys(self.encoder.adapters.parameters(), ADAPTER_LR_SCALE)
        return {parameter: scales.get(parameter, 1.0) for parameter in self.parameters() if parameter.requires_grad}


class BoxHead(nn.Module):
    """The logits of the lesion in a box prompt. The input is a crop, so the box is always at the same coordinates.

    It corrects the inscribed ellipse, from the U-Net's features and each pixel's position relative to the box.
    """

    def __init__(self, bottleneck_count: int, feature_count: int) -> None:
        super().__init__()
        self.context = _create_conv_block(bottleneck_count + 2, 24)
        self.block = _create_conv_block(24 + feature_count + 2, 24)
        self.head = nn.Conv2d(24, 1, 3, padding=1)

    def forward(self, bottleneck: Tensor, features: Tensor) -> Tensor:
        context = self.context(torch.cat([bottleneck, _compute_box_distances(bottleneck)], dim=1))
        distances = _compute_box_distances(features)
        y = self.block(torch.cat([_resize_bilinear(context, features.shape[-2:]), features, distances], dim=1))
        return self.head(y).float() + 4 * distances[:, :1].float()


class ChannelRefiner(nn.Module):
    """Corrects the logits of an RGB U-Net from all channels, by at most `MAX_LOGIT_CORRECTION`.

    The correction starts at 0, and no gradient reaches the U-Net. So the U-Net trains as it would on RGB alone, and
    cannot come to depend on channels whose statistics change between sites.
    """

    def __init__(self, in_channels: int, feature_count: int, out_channels: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(_create_conv_block(in_channels, 16, 2), _create_conv_block(16, 16, 2))
        self.block = _create_conv_block(16 + feature_count, 16)
        self.head = nn.Conv2d(16, out_channels, 3, padding=1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, inputs: Tensor, features: Tensor, logits: Tensor) -> Tensor:
        """`features` and `logits` have a quarter of the height and width of `inputs`."""
        correction = self.head(self.block(torch.cat([self.stem(inputs), features.detach()], dim=1)))
        return logits.detach() + MAX_LOGIT_CORRECTION * correction.float().tanh()


class PretrainedEncoder(nn.Module):
    """Maps (N, 3, H, W) RGB to feature maps at several levels. `weights` is as for `create_timm_model`.

    With an `adapter_rank`, the timm model is frozen, and each linear layer that would be trained gets an adapter.
    """

    def __init__(self, name: str, weights: str | None, trains_depthwise: bool, adapter_rank: int = 0) -> None:
        super().__init__()
        check_encoder_supported(name)
        if adapter_rank and not is_transformer(name):
            raise DermprepError(f"`encoder={name!r}` is not a ViT, which adapters need. Use `recipe='default'`.")
        if weights:
            check_safetensors_path(weights)
            load_tensors(Path(weights))  # timm would load a damaged file
        self.model = create_timm_model(name, weights, TRANSFORMER_INPUT_SIZE, _WEIGHTS_REMEDY)
        level_count = len(self.model.feature_info)
        self.patch_size = 1
        self.level_indices = list(range(level_count))[-3:]
        if is_transformer(name):
            self.patch_size = self.model.patch_embed.patch_size[0]
            self.level_indices = select_block_indices(level_count)
        self.out_channels = [self.model.feature_info[index]["num_chs"] for index in self.level_indices]
        self.model.prune_intermediate_layers(self.level_indices, prune_norm=False, prune_head=True)
        self.model.head = nn.Identity()  # pruning keeps the norm layer of a ConvNeXt's head
        freeze_layers(self.model, trains_depthwise)
        linear_layers = [layer for layer in self.model.modules() if isinstance(layer, nn.Linear)]
        self._adapted_layers = [layer for layer in linear_layers if adapter_rank and layer.weight.requires_grad]
        self.adapters = nn.ModuleList(LowRankAdapter(layer, adapter_rank) for layer in self._adapted_layers)
        if adapter_rank:
            self.model.requires_grad_(False)

    def merge_adapters(self) -> None:
        """Replace the adapters by their effect on the weights, for faster inference."""
        while self._adapted_layers:
            cast(LowRankAdapter, self.adapters.pop(-1)).merge_into(self._adapted_layers.pop())

    def forward(self, rgb: Tensor) -> list[Tensor]:
        rgb = _resize_bilinear(rgb, [round(size / self.patch_size) * self.patch_size for size in rgb.shape[-2:]])
        return self.model.forward_intermediates(rgb, self.level_indices, norm=True, intermediates_only=True)


def get_relative_depths(model: nn.Module) -> dict[nn.Parameter, float]:
    """Return the depth of each parameter of a timm `model`, in 12 steps from 0 at the input to 1."""
    parameters = list(model.parameters())
    return {parameter: 12 * index // len(parameters) / 11 for index, parameter in enumerate(parameters)}


def freeze_layers(model: nn.Module, trains_depthwise: bool) -> None:
    """Freeze the first `FROZEN_FRACTION` of a timm `model`, and unless `trains_depthwise` its depthwise layers."""
    for parameter, depth in get_relative_depths(model).items():
        parameter.requires_grad_(depth >= FROZEN_FRACTION)
    for layer in () if trains_depthwise else model.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels:
            layer.requires_grad_(False)  # also its bias, for which torch would compute the weight gradient too


def is_encoder_supported(name: str) -> bool:
    """Return whether `PretrainedUNet` supports the timm model `name`."""
    import timm

    return ":" not in name and timm.models.is_model_in_modules(name, ["vision_transformer", "convnext", "resnet"])


def check_encoder_supported(name: str) -> None:
    """Raise unless `is_encoder_supported`."""
    if not is_encoder_supported(name):
        raise DermprepError(
            f"`encoder={name!r}` is not one of timm's ViTs, ConvNeXts or ResNets. Try resnet34.a1_in1k."
        )


def _compute_box_distances(features: Tensor) -> Tensor:
    """Return two channels for `features` of a box prompt, which are positive inside the ellipse and inside the box."""
    size = features.shape[-1]
    x = ((torch.arange(size, device=features.device) * 2 + 1) / size - 1).abs() * BOX_CROP_SCALE
    y = x[:, None]
    distances = 1 - torch.stack([(x**2 + y**2).sqrt(), torch.maximum(x, y)])
    return (2 * distances).to(features.dtype).expand(features.shape[0], -1, -1, -1)


def _create_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(True))


def _create_double_conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(_create_conv_block(in_channels, out_channels), _create_conv_block(out_channels, out_channels))


def _resize_bilinear(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if tuple(x.shape[-2:]) == tuple(size) else nn.functional.interpolate(x, tuple(size), mode="bilinear")
