"""Calling a user's transform on a dataset item: a plain function, torchvision v2, or albumentations."""

import sys
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_V2_MODULE = "torchvision.transforms.v2"


def is_v2_imported() -> bool:
    """If false, no transform uses torchvision v2, and its import of several seconds is avoided."""
    return _V2_MODULE in sys.modules


def apply_transform(
    transform: Callable[..., Any], item: Sequence[Tensor], is_mask: Sequence[bool], rgb_slice: slice | None
) -> Any:
    """Call `transform` on `item`, which is an image and its targets. A resulting tuple holds plain tensors.

    `is_mask` has a flag for each target, and `rgb_slice` locates RGB among the image's channels.

    torchvision v2 transforms only the first plain tensor, and recognizes a mask by the type `tv_tensors.Mask`.
    """
    if _is_albumentations(transform):
        return _apply_albumentations(transform, item, is_mask, rgb_slice)
    if not is_v2_imported():
        return transform(*item)
    from torchvision import tv_tensors

    # Operations on a subclass are slower, so a function gets the image as the first plain tensor.
    image_type = tv_tensors.Image if isinstance(transform, nn.Module) else Tensor
    types = [image_type, *(tv_tensors.Mask if flag else Tensor for flag in is_mask)]
    result = _call_with_types(transform, item, types)
    if type(result) is not tuple:
        return result
    return tuple(value.as_subclass(Tensor) if isinstance(value, tv_tensors.TVTensor) else value for value in result)


def _call_with_types(transform: Callable[..., Any], item: Sequence[Any], types: Sequence[type[Tensor]]) -> Any:
    """Cast `item` to `types` before each step of a `Compose`: any tensor operation in a custom step drops them."""
    if len(item) > 1 and type(transform) is getattr(sys.modules[_V2_MODULE], "Compose", None):
        for step in transform.transforms:  # type: ignore[attr-defined]
            item = _call_with_types(step, item, types)
        return item
    if len(item) == len(types):
        item = [
            value.as_subclass(tensor_type) if type(value) is Tensor and tensor_type is not Tensor else value
            for value, tensor_type in zip(item, types, strict=True)
        ]
    return transform(*item)


def _is_albumentations(transform: object) -> bool:
    return any(base.__module__.partition(".")[0] == "albumentations" for base in type(transform).__mro__)


def _apply_albumentations(
    transform: Callable[..., Any], item: Sequence[Tensor], is_mask: Sequence[bool], rgb_slice: slice | None
) -> tuple[Tensor, ...]:
    """Pass RGB as the uint8 (H, W, 3) ``image`` that such pipelines are written for, and all else as the ``mask``.

    Its color transforms assume three channels in a fixed range, so the other channels get only the geometry.
    """
    image, *targets = item
    selected = rgb_slice or slice(0, len(image))
    pixels = _to_channels_last(image[selected])
    layers = [image[: selected.start], image[selected.stop :], *compress(targets, is_mask)]
    sizes = [len(layer) for layer in layers]
    arguments = {"mask": _to_channels_last(torch.cat(layers))} if any(sizes) else {}
    result = transform(image=np.rint(pixels * 255).astype(np.uint8) if rgb_slice else pixels, **arguments)
    image = _to_channels_first(result["image"])
    image = image / 255 if image.dtype == torch.uint8 else image
    if not arguments:
        return image, *targets
    stacked = result["mask"]
    if isinstance(stacked, Tensor) and stacked.shape[:2] == image.shape[1:] and stacked.shape[-1] == sum(sizes):
        stacked = stacked.numpy()  # `ToTensorV2` does not transpose a mask by default
    before, after, *masks = _to_channels_first(stacked).split(sizes)
    remaining_masks = iter(masks)
    pairs = zip(targets, is_mask, strict=True)
    return torch.cat([before, image, after]), *(next(remaining_masks) if flag else value for value, flag in pairs)


def _to_channels_last(tensor: Tensor) -> np.ndarray:
    return tensor.permute(1, 2, 0).contiguous().numpy()


def _to_channels_first(values: np.ndarray | Tensor) -> Tensor:
    """Convert an (H, W) or (H, W, C) array to (C, H, W). A tensor already has that layout."""
    if isinstance(values, Tensor):
        return values.reshape(-1, *values.shape[-2:])
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(np.atleast_3d(values), 2, 0)))
