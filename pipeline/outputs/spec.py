"""Build parameters, the declaration of an output, and the record of an output in a store or a run.

An output is one stored array: a channel, a mask, the angle or the features. This module imports no numerical library.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from dermprep.pipeline.datasets.pairing import FILE_ROLES, MASK_ROLE
from dermprep.pipeline.datasets.spec import BLANK_GROUP_CHOICES, UNANNOTATED_CHOICES, SourceOptions
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.masks.spec import (
    AUTO,
    LESION_CLASSES,
    ORIENTATIONS,
    POLARITIES,
    MaskClasses,
    MaskOptions,
    parse_lesion_values,
)

if TYPE_CHECKING:
    from dermprep.pipeline.images.frame import Frame

MIN_IMAGE_SIZE = 16
MAX_IMAGE_SIZE = 1024
STORE_SIZE = -1  # in a declared shape, a placeholder for `Parameters.size`
CLASS_COUNT = -2  # likewise, for the number of `Parameters.target_classes`
ASPECTS = STRETCH, PAD, CROP = "stretch", "pad", "crop"
# No channel depends on these, so they can change in an existing store. The value "auto" clears one.
_MUTABLE_PARAMETERS = (
    *("lesion", "classes", "mask_orientation", "annotator"),
    *("table", "columns", "pairs", "unannotated", "blank_groups"),
)
_PARAMETER_CHOICES = {
    "mask_orientation": ORIENTATIONS,
    "unannotated": UNANNOTATED_CHOICES,
    "blank_groups": BLANK_GROUP_CHOICES,
}


class StepRecord(Struct, frozen=True):
    """A preprocessing step as a store or a run records it. A custom step's `name` is its ``module:function``."""

    name: str
    version: str
    resolution: int | None = None  # the pixels that it needs on an image's shorter side; None means all


class Parameters(Struct, frozen=True):
    """The keywords of `build` that affect stored values. A store's manifest and a run's configuration record them.

    `mask_classes` is what the source resolves `classes` to. It is None for binary masks with no ignore pixels.
    """

    dataset: str
    size: int = 128
    resample: str = "area"
    angle: float | None = None
    seed: int = 0
    group_by: str | None = None
    lesion: str | None = None
    mask_orientation: str | None = None
    annotator: str | None = None
    table: str | None = None
    columns: str | None = None
    pairs: str | None = None
    unannotated: str | None = None
    blank_groups: str | None = None
    preprocess: tuple[StepRecord, ...] = ()
    aspect: str = STRETCH
    classes: str | None = None
    mask_classes: MaskClasses | None = None

    @property
    def transforms_image(self) -> bool:
        """Whether the stored image is anything but the whole source image, stretched to a square."""
        return bool(self.preprocess) or self.aspect != STRETCH

    @property
    def needs_extended_format(self) -> bool:
        """Whether release 0.4 would misread a store, run or export. Otherwise they keep the formats that it opens."""
        return self.transforms_image or self.mask_classes is not None

    @property
    def has_ignore_pixels(self) -> bool:
        """Whether stored masks can have pixels that stay out of a loss: padding, or those that the source ignores."""
        return self.aspect == PAD or self.mask_classes is not None

    @property
    def target_classes(self) -> MaskClasses:
        """The classes that a network learns from the masks."""
        return self.mask_classes or LESION_CLASSES

    @property
    def step_resolutions(self) -> list[int | None]:
        return [step.resolution for step in self.preprocess]

    @property
    def source_options(self) -> SourceOptions:
        """The parameters that control how the source is listed."""
        return msgspec.convert(self, SourceOptions, from_attributes=True)

    @property
    def mask_options(self) -> MaskOptions:
        """The parameters that control how masks are interpreted."""
        return MaskOptions(self.lesion, self.mask_orientation, self.annotator, self.mask_classes)

    def create_frame(self, height: int, width: int, crop: tuple[int, ...] = ()) -> Frame:
        """Return the frame of an image of this native size. An empty `crop` means the whole image."""
        from dermprep.pipeline.images.frame import Frame

        return Frame.from_crop(height, width, crop, self.size, is_padded=self.aspect == PAD)


class Retention(Enum):
    """When a store includes an output. A row can be ready without its `ON_REQUEST` outputs."""

    ALWAYS = auto()
    BY_DEFAULT = auto()
    WITH_MASK_CLASSES = auto()  # exactly if `Parameters.mask_classes` is set
    ON_REQUEST = auto()


@dataclass(frozen=True)
class Scale:
    """The steps that map a channel's stored values to a network's input range, in order of application.

    Attributes
    ----------
    divisor
        Divide by this.
    logarithm
        Take the logarithm.
    stretch
        Map each image's low and high percentiles to 0 and 1. This is for values with no fixed range.
    """

    divisor: int = 1
    logarithm: bool = False
    stretch: bool = False


class ArraySpec(Struct, frozen=True):
    """An output as a store or a run records it. The fields are those of `Output`, resolved for one `Parameters`."""

    version: str
    needs: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...] = ()

    @property
    def channel_count(self) -> int:
        """The number of (S, S) channels in a row, which is 0 for a scalar or a vector."""
        if len(self.shape) == 3:
            return self.shape[0]
        return 1 if len(self.shape) == 2 else 0

    @property
    def reads_files(self) -> bool:
        """Whether the output depends directly on a source file, and not only on other outputs."""
        return any(dependency in FILE_ROLES for dependency in self.needs)

    @property
    def is_channel(self) -> bool:
        """Whether the output can be an input of a network."""
        return self.channel_count > 0 and MASK_ROLE not in self.needs


@dataclass(frozen=True, kw_only=True)
class Output:
    """The declaration of one stored array.

    Attributes
    ----------
    name
        The array's name in the store.
    title
        The display name in figures and tables.
    version
        Change it whenever the values change.
    compute
        Returns one row's value from a `SourceImage`.
    needs
        The dependencies: names of other outputs, and roles of source files.
    dtype
        The stored type.
    shape
        The shape of one row, or None if it must be inferred by calling `compute`.
    retention
        When a store includes the output.
    mutable_parameters
        The `Parameters` that affect the values and can change in a store. They are part of the recorded version.
    fixed_parameters
        The other `Parameters` that affect the values, besides `size` and `resample`.
    follows_frame
        Whether the output is computed from a source file with `Parameters.preprocess` and `Parameters.aspect` applied.
    padding_value
        The value outside the image, with ``aspect="pad"``.
    is_lossless
        Whether values are stored without rounding, so that other outputs can be computed from the stored values.
    get_row_fields
        Returns, from a `SourceImage`, the `Row` fields that are set when the output is computed.
    scale
        How the values are scaled for a network.
    has_unit_range
        Whether the values are in 0..1 after `scale.divisor`. If not, a preview stretches their contrast.
    plot_summary
        Plots the values of all rows below a preview. Takes matplotlib axes and the values.
    is_in_paper
        Whether the output is among the ten channels of Abhishek et al. (2020).
    departure
        How the computation departs from that paper, if none of its `fixed_parameters` is set.
    """

    name: str
    title: str
    version: int | str
    compute: Callable[[Any], Any]
    needs: tuple[str, ...]
    dtype: str = "float16"
    shape: tuple[int, ...] | None = (STORE_SIZE, STORE_SIZE)
    retention: Retention = Retention.BY_DEFAULT
    mutable_parameters: tuple[str, ...] = ()
    fixed_parameters: tuple[str, ...] = ()
    follows_frame: bool = False
    padding_value: int = 0
    is_lossless: bool = False
    get_row_fields: Callable[[Any], Mapping[str, Any]] | None = None
    scale: Scale = Scale()
    has_unit_range: bool = False
    plot_summary: Callable[[Any, Any], None] | None = None
    is_in_paper: bool = False
    departure: str = ""


def choose_parameters(requested: dict[str, Any], recorded: Parameters | None, store: str) -> Parameters:
    """Validate the `requested` parameters, and complete them from the `recorded` ones or from the defaults.

    Parameters
    ----------
    requested
        Values by field name of `Parameters`. None means not set.
    recorded
        The parameters of the existing store, if any. Requesting another value for an immutable one is an error.
    store
        The store's path, for error messages.
    """
    requested = {name: value for name, value in requested.items() if value is not None}
    _validate_parameters(requested)
    updates = {name: str(requested.pop(name)) for name in _MUTABLE_PARAMETERS if name in requested}
    recorded = recorded or msgspec.convert(requested, Parameters)
    conflicts = [
        f"`{name}=` is {recorded_text} there and {text} here"
        for name, value in requested.items()
        if (recorded_text := format_parameter(getattr(recorded, name))) != (text := format_parameter(value))
    ]
    if conflicts:
        raise DermprepError(
            f"{store} was built differently: {'; '.join(conflicts)}. Nothing was changed. "
            "Pass another `store=`, or use the store's values."
        )
    values = {name: None if text == AUTO else text for name, text in updates.items()}
    if values.get("classes") and recorded.lesion not in POLARITIES:  # both select classes, so one replaces the other
        values.setdefault("lesion", None)
    elif values.get("lesion") not in (None, *POLARITIES):
        values.setdefault("classes", None)
    # The steps have the recorded names, and may have new versions.
    return msgspec.structs.replace(recorded, **values, preprocess=requested.get("preprocess", recorded.preprocess))


def format_parameter(value: Any) -> str:
    """Return a value of `Parameters` as a caller writes it. Steps are given by name, without their versions."""
    if isinstance(value, tuple):
        return ",".join(step.name for step in value) or "none"
    return "unset" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def get_array_spec(output: Output, parameters: Parameters) -> ArraySpec:
    """Resolve the version and the shape of `output` for `parameters`. An undeclared shape becomes ()."""
    parameter_values = [getattr(parameters, name) for name in output.mutable_parameters]
    if output.follows_frame and parameters.preprocess:
        parameter_values.append(compute_value_digest(msgspec.to_builtins(parameters.preprocess)))
    if output.retention is Retention.WITH_MASK_CLASSES:
        parameter_values.append(compute_value_digest(msgspec.to_builtins(parameters.mask_classes)))
    version = "+".join([str(output.version), *filter(None, parameter_values)])
    sizes = {STORE_SIZE: parameters.size, CLASS_COUNT: len(parameters.target_classes.names)}
    shape = tuple(sizes.get(size, size) for size in output.shape or ())
    return ArraySpec(version, output.needs, output.dtype, shape)


def find_dependents(specs: Mapping[str, ArraySpec], changed: Iterable[str]) -> set[str]:
    """Return the names in `changed`, and those of all outputs that depend on them transitively."""
    closure = set(changed)
    while additions := {name for name, spec in specs.items() if closure.intersection(spec.needs)} - closure:
        closure |= additions
    return closure


def add_dependencies(outputs: Mapping[str, Output | ArraySpec], names: Sequence[str]) -> list[str]:
    """Return `names` and all outputs on which they depend transitively, in the order of `outputs`."""
    closure = set(names)
    while additions := {other for name in closure for other in outputs[name].needs if other in outputs} - closure:
        closure |= additions
    return [name for name in outputs if name in closure]


def compute_lineage_digest(specs: Mapping[str, ArraySpec], name: str) -> str:
    """Digest the versions of the output `name` and of its transitive dependencies.

    The versions of outputs that read source files are excluded, so a change to decoding does not invalidate a model.
    """
    spec = specs[name]
    if spec.reads_files:
        return name
    return compute_value_digest(spec.version, [compute_lineage_digest(specs, dependency) for dependency in spec.needs])


def _validate_parameters(values: Mapping[str, Any]) -> None:
    if not MIN_IMAGE_SIZE <= values.get("size", MIN_IMAGE_SIZE) <= MAX_IMAGE_SIZE:
        raise DermprepError(f"`size={values['size']}` must be between {MIN_IMAGE_SIZE} and {MAX_IMAGE_SIZE}.")
    if values.get("resample", "area") not in ("area", "nearest"):
        raise DermprepError(f"`resample={values['resample']!r}` must be area or nearest.")
    if values.get("aspect", STRETCH) not in ASPECTS:
        raise DermprepError(f"`aspect={values['aspect']!r}` must be stretch, pad or crop.")
    if not 0 <= values.get("angle", 0) <= 360:
        raise DermprepError(f"`angle={values['angle']}` must be between 0 and 360 degrees.")
    for name, choices in _PARAMETER_CHOICES.items():
        if values.get(name, AUTO) not in (AUTO, *choices):
            raise DermprepError(f"`{name}={values[name]!r}` must be {', '.join(choices)} or auto.")
    parse_lesion_values(values.get("lesion"))
