"""The preprocessor that building and prediction share, and the record by which two configurations are compared."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dermprep.pipeline.datasets.pairing import IMAGE_ROLE
from dermprep.pipeline.outputs.custom import ChannelLike, declare_channels
from dermprep.pipeline.outputs.registry import BUILT_IN
from dermprep.pipeline.outputs.spec import (
    ArraySpec,
    Parameters,
    add_dependencies,
    compute_lineage_digest,
    format_parameter,
    get_array_spec,
)
from dermprep.pipeline.outputs.step_registry import CustomSteps
from dermprep.pipeline.source_files import SourceFile

if TYPE_CHECKING:
    import numpy as np

    from dermprep.pipeline.images.frame import Frame
    from dermprep.pipeline.outputs.source_image import SourceImage

_IMAGE_PARAMETERS = ("size", "resample", "preprocess", "aspect")  # those on which every channel depends


@dataclass(frozen=True)
class Preprocessing:
    """How the channels of a store or a run were computed. `specs` includes their transitive dependencies."""

    parameters: Parameters
    specs: Mapping[str, ArraySpec]

    def list_differences(self, other: Preprocessing, channels: Sequence[str], ignore: Sequence[str] = ()) -> list[str]:
        """Describe each parameter and version with which `other` computes `channels` differently.

        The parameters named in `ignore` are not compared.
        """
        outputs = [BUILT_IN[name] for name in add_dependencies(self.specs, channels) if name in BUILT_IN]
        messages = []
        for name in (*_IMAGE_PARAMETERS, *(name for output in outputs for name in output.fixed_parameters)):
            expected = getattr(self.parameters, name)
            actual = getattr(other.parameters, name)
            if actual == expected or name in ignore:
                continue
            if format_parameter(actual) == format_parameter(expected):
                messages.append(f"a step of `{name}={format_parameter(actual)!r}` has another version")
            else:
                messages.append(f"`{name}=` is {format_parameter(actual)} in place of {format_parameter(expected)}")
        return messages + [
            f"{name} has another version"
            for name in channels
            if compute_lineage_digest(self.specs, name) != compute_lineage_digest(other.specs, name)
        ]

    def list_departures(self, channels: Sequence[str]) -> list[str]:
        """Describe each way in which `channels` depart from those of Abhishek et al. (2020)."""
        messages = []
        if self.parameters.transforms_image:
            steps = format_parameter(self.parameters.preprocess)
            messages.append(f"The steps are {steps}, with aspect {self.parameters.aspect}; the paper only resizes.")
        for name in add_dependencies(self.specs, channels):
            output = BUILT_IN.get(name)
            if name in channels and not (output and output.is_in_paper):
                messages.append(f"The paper has no channel {name}.")
            elif output and output.departure:
                overrides = [
                    f"The {parameter} is fixed at {value}; the paper searches for it."
                    for parameter in output.fixed_parameters
                    if (value := getattr(self.parameters, parameter)) is not None
                ]
                messages += overrides or [output.departure]
        return messages


@dataclass(frozen=True)
class Preprocessed:
    """One image's channels, equal to those that a store would have.

    Attributes
    ----------
    values
        (S, S) or (C, S, S) arrays in the stored dtype, by channel name.
    frame
        The native size after EXIF transposition, the crop and the padding.
    """

    values: dict[str, np.ndarray]
    frame: Frame


class Preprocessor:
    """Computes the built-in outputs and the custom `channels` with one set of `parameters`.

    `custom_steps` has the functions of the custom steps that `parameters` records.
    """

    def __init__(
        self, parameters: Parameters, channels: Iterable[ChannelLike] = (), custom_steps: CustomSteps | None = None
    ) -> None:
        self.custom_steps = custom_steps or {}
        self.parameters = parameters
        self.custom_outputs = declare_channels(channels)
        self.outputs = BUILT_IN | self.custom_outputs
        self._specs: dict[str, ArraySpec] = {}

    @property
    def preprocessing(self) -> Preprocessing:
        """The parameters and the specs of all outputs."""
        return Preprocessing(self.parameters, {name: self.get_spec(name) for name in self.outputs})

    def get_spec(self, name: str, recorded: ArraySpec | None = None) -> ArraySpec:
        """Return the spec of the output `name`.

        A custom channel is called once to infer its shape, unless a store's `recorded` spec has the same version.
        """
        if name not in self._specs:
            output = self.outputs[name]
            spec = get_array_spec(output, self.parameters)
            if output.shape is None:
                shape = recorded.shape if recorded and recorded.version == spec.version else self._infer_shape(name)
                spec = replace(spec, shape=shape)
            self._specs[name] = spec
        return self._specs[name]

    def open_image(self, source: SourceFile | np.ndarray) -> SourceImage:
        """Return the `SourceImage` of a file, or of EXIF-transposed uint8 (H, W, 3) pixels."""
        from dermprep.pipeline.outputs.source_image import ArrayImage, SourceImage

        if isinstance(source, SourceFile):
            return SourceImage({IMAGE_ROLE: source}, self.parameters, self.outputs, custom_steps=self.custom_steps)
        return ArrayImage(source, self.parameters, self.outputs, self.custom_steps)

    def preprocess_image(self, image: SourceImage, channels: Sequence[str]) -> Preprocessed:
        """Compute the named `channels` of `image`."""
        values = {name: image.compute_stored_output(name, self.get_spec(name)) for name in channels}
        return Preprocessed(values, image.frame)

    def _infer_shape(self, name: str) -> tuple[int, ...]:
        """Compute the output `name` on a synthetic image, and return its shape."""
        from dermprep.pipeline.images.synthetic import generate_lesion
        from dermprep.pipeline.outputs.source_image import wrap_working_image

        size = self.parameters.size
        return (
            wrap_working_image(generate_lesion(0, size, size)[0], self.parameters, self.outputs)
            .compute_output(name)
            .shape
        )
