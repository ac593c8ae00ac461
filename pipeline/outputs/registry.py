"""The built-in outputs. Their functions are imported on first call, so this module imports no numerical library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

from dermprep.pipeline.datasets.pairing import IMAGE_ROLE, MASK_ROLE, PREDICTION_ROLE
from dermprep.pipeline.features.names import FEATURES_VERSION, STORED
from dermprep.pipeline.masks.spec import IGNORE_INDEX
from dermprep.pipeline.outputs.spec import CLASS_COUNT, STORE_SIZE, Output, Retention, Scale

# The outputs that other modules refer to by name.
RGB = "rgb"
MASK = "mask"
NATIVE_MASK = "native_mask"
CLASS_MASKS = "class_masks"
NATIVE_CLASS_MASKS = "native_class_masks"
FEATURES = "features"
PREDICTED_FEATURES = "predicted_features"

_IMAGE_VERSION = 2
_MASK_VERSION = 2
_ILLUMINATION_VERSION = 1
_FEATURES_VERSION = f"{FEATURES_VERSION}.{_IMAGE_VERSION}.{_MASK_VERSION}.{_ILLUMINATION_VERSION}"
_MASK_PARAMETERS = ("lesion", "mask_orientation", "annotator", "classes")


@dataclass(frozen=True)
class LazyFunction:
    """A function that is imported on first call. `reference` is ``module:function``, below ``dermprep.pipeline``."""

    reference: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _resolve_reference(self.reference)(*args, **kwargs)


@dataclass(frozen=True)
class ChannelFunction:
    """Adapts ``function(rgb, **needs)`` to `Output.compute`. `rgb` is the uint8 (S, S, 3) image."""

    function: Callable[..., Any]
    needs: tuple[str, ...]

    def __call__(self, image: Any) -> Any:
        return self.function(image.rgb, **{name: image.compute_output(name) for name in self.needs})


@cache
def _resolve_reference(reference: str) -> Any:
    return resolve_name(f"dermprep.pipeline.{reference}")


def _declare_channel(name: str, title: str, reference: str, needs: tuple[str, ...] = (), **fields: Any) -> Output:
    """Declare a channel that is computed by `reference`, a ``module:function`` in the package `channels`.

    The function receives the image, and each output in `needs` as a keyword. `fields` are passed to `Output`.
    """
    compute = ChannelFunction(LazyFunction(f"channels.{reference}"), needs)
    return Output(name=name, title=title, compute=compute, needs=(RGB, *needs), **fields)


_DECLARATIONS = (
    Output(
        name=RGB,
        title="RGB",
        version=_IMAGE_VERSION,
        compute=LazyFunction("outputs.source_image:compute_rgb"),
        get_row_fields=LazyFunction("outputs.source_image:describe_image"),
        needs=(IMAGE_ROLE,),
        dtype="uint8",
        shape=(3, STORE_SIZE, STORE_SIZE),
        retention=Retention.ALWAYS,
        follows_frame=True,
        is_lossless=True,
        scale=Scale(divisor=255),
        has_unit_range=True,
        is_in_paper=True,
    ),
    _declare_channel("r_norm", "R'", "bands:compute_normalized_red", version=1, is_in_paper=True),
    _declare_channel("v_star", "V*", "bands:compute_inverted_value", version=1, has_unit_range=True, is_in_paper=True),
    Output(
        name="angle",
        title="Angle",
        version=1,
        compute=LazyFunction("outputs.source_image:compute_projection_angle"),
        needs=(RGB,),
        dtype="float64",
        shape=(),
        fixed_parameters=("angle",),
        is_lossless=True,
        plot_summary=LazyFunction("outputs.source_image:plot_angle_histogram"),
        departure="The angle search bins by n^(-1/3), and adds 180 degrees where that makes the lesion dark.",
    ),
    _declare_channel(
        "intrinsic",
        "Intrinsic",
        "intrinsic:compute_intrinsic",
        needs=("angle",),
        version=1,
        scale=Scale(logarithm=True, stretch=True),
        is_in_paper=True,
    ),
    _declare_channel(
        "gray", "GRAY", "bands:compute_density_gray", version=1, scale=Scale(stretch=True), is_in_paper=True
    ),
    _declare_channel(
        "sa",
        "SA",
        "intrinsic:attenuate_shading",
        needs=("intrinsic",),
        version=1,
        shape=(3, STORE_SIZE, STORE_SIZE),
        has_unit_range=True,
        is_in_paper=True,
        departure="SA normalises by the 1st and 99th percentiles; the paper does not say how it normalises.",
    ),
    _declare_channel(
        "corrected_v",
        "Corrected V",
        "illumination:compute_corrected_value",
        version=_ILLUMINATION_VERSION,
        has_unit_range=True,
    ),
    Output(
        name=MASK,
        title="Mask",
        version=_MASK_VERSION,
        compute=LazyFunction("outputs.source_image:compute_mask"),
        get_row_fields=LazyFunction("outputs.source_image:describe_mask"),
        needs=(IMAGE_ROLE, MASK_ROLE),
        dtype="uint8",
        retention=Retention.ALWAYS,
        mutable_parameters=_MASK_PARAMETERS,
        follows_frame=True,
        has_unit_range=True,
    ),
    Output(
        name=NATIVE_MASK,
        title="Native mask",
        version=_MASK_VERSION,
        compute=LazyFunction("outputs.source_image:compute_native_mask"),
        needs=(IMAGE_ROLE, MASK_ROLE),
        dtype="string",
        shape=(),
        retention=Retention.ALWAYS,
        mutable_parameters=_MASK_PARAMETERS,
        is_lossless=True,
    ),
    Output(
        name=CLASS_MASKS,
        title="Classes",
        version=_MASK_VERSION,
        compute=LazyFunction("outputs.source_image:compute_class_masks"),
        needs=(IMAGE_ROLE, MASK_ROLE),
        dtype="uint8",
        shape=(CLASS_COUNT, STORE_SIZE, STORE_SIZE),
        retention=Retention.WITH_MASK_CLASSES,
        mutable_parameters=_MASK_PARAMETERS,
        follows_frame=True,
        padding_value=IGNORE_INDEX,
    ),
    Output(
        name=NATIVE_CLASS_MASKS,
        title="Native classes",
        version=_MASK_VERSION,
        compute=LazyFunction("outputs.source_image:compute_native_class_masks"),
        needs=(IMAGE_ROLE, MASK_ROLE),
        dtype="string",
        shape=(),
        retention=Retention.WITH_MASK_CLASSES,
        mutable_parameters=_MASK_PARAMETERS,
    ),
    Output(
        name=FEATURES,
        title="Features",
        version=_FEATURES_VERSION,
        compute=LazyFunction("outputs.source_image:compute_features"),
        needs=(IMAGE_ROLE, MASK_ROLE, NATIVE_MASK),
        dtype="float64",
        shape=(len(STORED),),
        retention=Retention.ON_REQUEST,
    ),
    Output(
        name=PREDICTED_FEATURES,
        title="Features on predicted masks",
        version=_FEATURES_VERSION,
        compute=LazyFunction("outputs.source_image:compute_predicted_features"),
        needs=(IMAGE_ROLE, PREDICTION_ROLE),
        dtype="float64",
        shape=(len(STORED),),
        retention=Retention.ON_REQUEST,
    ),
)
BUILT_IN = {output.name: output for output in _DECLARATIONS}
PAPER_CHANNELS = tuple(output.name for output in _DECLARATIONS if output.is_in_paper)
REQUIRED_OUTPUTS = frozenset(output.name for output in _DECLARATIONS if output.retention is Retention.ALWAYS)
CLASS_OUTPUTS = tuple(output.name for output in _DECLARATIONS if output.retention is Retention.WITH_MASK_CLASSES)


def get_default_outputs() -> list[str]:
    """Return the names of the outputs that `build` stores by default, for any source."""
    return [name for name, output in BUILT_IN.items() if output.retention in (Retention.ALWAYS, Retention.BY_DEFAULT)]


def parse_channels(channels: str | Sequence[str]) -> tuple[str, ...]:
    """Return the unique names in a sequence or comma-separated string, in order. ``all`` is `PAPER_CHANNELS`."""
    names: list[str] = []
    for part in channels.split(",") if isinstance(channels, str) else channels:
        names += PAPER_CHANNELS if part.strip() == "all" else [part.strip()]
    return tuple(dict.fromkeys(names or [""]))


def get_scale(name: str) -> Scale:
    """Return the `Scale` of the channel `name`. That of a custom channel is the identity."""
    return BUILT_IN[name].scale if name in BUILT_IN else Scale()


def get_title(name: str) -> str:
    """Return the display name of the output `name`."""
    return BUILT_IN[name].title if name in BUILT_IN else name


def are_features_compatible(version: str, other_version: str) -> bool:
    """Return whether two versions of the features differ only in their image and mask decoding versions."""
    parts = version.split(".")
    other_parts = other_version.split(".")
    return parts[0] == other_parts[0] and parts[-1] == other_parts[-1]
