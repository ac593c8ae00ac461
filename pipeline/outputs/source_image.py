"""`SourceImage`, which computes one image's outputs for building, predicting and the Python API.

The functions that compute the built-in outputs from more than the working image are here too.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dermprep.pipeline.channels.intrinsic import find_invariant_angle
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE, MASK_ROLE, PREDICTION_ROLE, get_base_role
from dermprep.pipeline.datasets.tables.review import MaskKey
from dermprep.pipeline.errors import DermprepError, InvalidImageError
from dermprep.pipeline.features.names import FEATURE_IMAGE_SIZE
from dermprep.pipeline.images.decode import (
    DecodedArray,
    DecodedImage,
    decode_working_image,
    resize_to_square,
    validate_rgb,
)
from dermprep.pipeline.images.frame import Frame
from dermprep.pipeline.images.perceptual_hash import compute_perceptual_hash
from dermprep.pipeline.images.resize import fit_size
from dermprep.pipeline.jit import jit_compile
from dermprep.pipeline.masks.decode import DecodedMask, decode_class_mask, decode_mask, is_mask_like
from dermprep.pipeline.masks.ground_truth import GroundTruth, align_mask, resolve_ground_truth
from dermprep.pipeline.masks.rasterize import rasterize_annotation
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.masks.spec import Annotation, ClassEncoding
from dermprep.pipeline.outputs.custom import ChannelLike, declare_channels
from dermprep.pipeline.outputs.registry import BUILT_IN, NATIVE_MASK, RGB
from dermprep.pipeline.outputs.spec import PAD, ArraySpec, Output, Parameters
from dermprep.pipeline.outputs.step_registry import CustomSteps, resolve_steps
from dermprep.pipeline.outputs.steps import transform_image
from dermprep.pipeline.predicted_masks import PredictionIndex, is_accepted
from dermprep.pipeline.source_files import SourceFile


class SourceMasks(NamedTuple):
    """An image's decoded masks: those that a person drew or edited, and unedited predictions by their review."""

    manual: list[DecodedMask]
    accepted: list[DecodedMask]
    predicted: list[DecodedMask]


class SourceImage:
    """One image and its masks. Each file is read, and each output is computed, on first use and only once.

    Attributes
    ----------
    files
        The source files, by role.
    contents
        The bytes of the files that have been read, by role.
    values
        The outputs that have been computed, by name, without padding. A caller may add those that a store has.
    predictions
        The masks that `predict` has written, which are not ground truth.
    custom_steps
        The functions of the custom steps in `parameters`.
    accepted_masks
        The `predictions` that a review has made ground truth.
    """

    def __init__(
        self,
        files: Mapping[str, SourceFile],
        parameters: Parameters,
        outputs: Mapping[str, Output],
        predictions: PredictionIndex | None = None,
        custom_steps: CustomSteps | None = None,
        accepted_masks: Collection[MaskKey] = (),
    ) -> None:
        self.accepted_masks = accepted_masks
        self.custom_steps = custom_steps or {}
        self.files = files
        self.parameters = parameters
        self.outputs = outputs
        self.predictions = predictions or PredictionIndex()
        self.contents: dict[str, bytes] = {}
        self.values: dict[str, Any] = {}

    def read_content(self, role: str) -> bytes:
        """Return the bytes of the file that has `role`."""
        if role not in self.contents:
            try:
                self.contents[role] = self.files[role].read_bytes()
            except OSError as error:
                reason = f"{self.files[role].name} cannot be read ({error.strerror or error}). Restore or remove it."
                raise DermprepError(reason) from error
        return self.contents[role]

    def compute_output(self, name: str) -> Any:
        """Return the output `name` at full precision."""
        if name not in self.values:
            self.values[name] = self.outputs[name].compute(self)
        return self.values[name]

    def compute_stored_output(self, name: str, spec: ArraySpec) -> Any:
        """Return the output `name` with the shape and precision that `spec` gives it in a store."""
        output = self.compute_output(name)
        if spec.channel_count and self.parameters.aspect == PAD:
            output = self.frame.add_padding(output, self.outputs[name].padding_value)
        if spec.shape and np.shape(output) != spec.shape:
            raise DermprepError(f"channel {name} returned the shape {np.shape(output)} instead of {spec.shape}")
        return to_float16(output) if spec.dtype == "float16" else output

    def restore_values(self, stored_values: Mapping[str, Any], height: int, width: int, crop: tuple[int, ...]) -> None:
        """Use a row's lossless `stored_values`, and its size and `crop`, so that no preprocessing step runs again."""
        self.values = dict(stored_values)
        if RGB in stored_values:
            self.frame = self.parameters.create_frame(height, width, crop)
            self.values[RGB] = self.frame.remove_padding(stored_values[RGB])

    def copy_with_parameters(self, parameters: Parameters) -> SourceImage:
        """Return the same image file with other `parameters`, such as those of a network's training store."""
        other = SourceImage({IMAGE_ROLE: self.files[IMAGE_ROLE]}, parameters, self.outputs)
        other.contents[IMAGE_ROLE] = self.read_content(IMAGE_ROLE)
        return other

    def get_feature_inputs(self, use_prediction: bool) -> tuple[np.ndarray, np.ndarray | None, bool]:
        """Return the (H, W, 3) image and (H, W) mask on which features are measured, and whether it is a prediction.

        With `use_prediction`, the mask is the file that has `PREDICTION_ROLE`. It is None if the image has no mask.
        """
        rgb = self.feature_pixels
        if use_prediction:
            prediction = decode_mask(self.read_content(PREDICTION_ROLE), self.files[PREDICTION_ROLE].name)
        elif self.values.get(NATIVE_MASK):
            return rgb, RunLengthMask.from_text(self.values[NATIVE_MASK]).to_resized_array(*rgb.shape[:2]), False
        elif self.ground_truth:
            return rgb, self.ground_truth.rle_mask.to_resized_array(*rgb.shape[:2]), False
        elif predicted_masks := self.masks.predicted:
            prediction = predicted_masks[0]
        else:
            return rgb, None, False
        return rgb, align_mask(prediction, self.feature_image, rgb, "upright")[0].to_resized_array(*rgb.shape[:2]), True

    @property
    def decoded_image(self) -> DecodedImage:
        """The decoded file, which has the native size and the EXIF orientation."""
        return self._decoded[1]

    @property
    def original_pixels(self) -> np.ndarray:
        """The whole 8-bit image, stretched to (S, S, 3), with no preprocessing step applied."""
        return self._decoded[0]

    @property
    def working_pixels(self) -> np.ndarray:
        """The 8-bit (h, w, 3) image after the preprocessing steps, at the size of `frame.content`."""
        return self._transformed[0]

    @cached_property
    def frame(self) -> Frame:
        """The crop and the padding that make the image square."""
        return self._transformed[1]

    @cached_property
    def rgb(self) -> np.ndarray:
        """The `working_pixels`, from which every channel is computed. They may come from `values`."""
        return np.require(np.moveaxis(self.compute_output(RGB), 0, 2), requirements=["C", "W"])

    @cached_property
    def ground_truth(self) -> GroundTruth | None:
        """The ground truth at the image's native size, if it has any."""
        if masks := self.masks.manual + self.masks.accepted:
            return resolve_ground_truth(masks, self.decoded_image, self.original_pixels, self.parameters.mask_options)
        return None

    @cached_property
    def segmentation(self) -> Segmentation | None:
        """The classes and ignore pixels of `ground_truth`, if `parameters` has `mask_classes`."""
        truth = self.ground_truth
        return Segmentation(truth.class_masks, truth.ignore_masks) if truth else None

    @cached_property
    def feature_image(self) -> DecodedImage:
        """The file, decoded at a resolution that suffices for features and embeddings."""
        return DecodedImage(self.read_content(IMAGE_ROLE), self.files[IMAGE_ROLE].name, min_size=FEATURE_IMAGE_SIZE)

    @cached_property
    def feature_pixels(self) -> np.ndarray:
        """The 8-bit (H, W, 3) image on which features are measured, at the native aspect ratio."""
        return self.feature_image.to_resized_array(
            *fit_size(self.feature_image.height, self.feature_image.width, FEATURE_IMAGE_SIZE)
        )

    @cached_property
    def _decoded(self) -> tuple[np.ndarray, DecodedImage]:
        name = self.files[IMAGE_ROLE].name
        parameters = self.parameters
        rgb, decoded = decode_working_image(
            self.read_content(IMAGE_ROLE), name, parameters.size, parameters.resample, parameters.step_resolutions
        )
        if is_mask_like(rgb):
            raise InvalidImageError(
                f"{name} is a mask, not a natural image. "
                "Put masks in a directory named masks, or pair them in a CSV manifest."
            )
        return rgb, decoded

    @cached_property
    def _transformed(self) -> tuple[np.ndarray, Frame]:
        parameters = self.parameters
        pixels, decoded = self._decoded
        if not parameters.transforms_image:
            return pixels, parameters.create_frame(decoded.height, decoded.width)
        return transform_image(decoded, resolve_steps(parameters.preprocess, self.custom_steps), parameters)

    @cached_property
    def masks(self) -> SourceMasks:
        """The source's masks for this image."""
        masks = SourceMasks([], [], [])
        has_classes = len(self.parameters.target_classes.names) > 1
        for role, file in self.files.items():
            if get_base_role(role) == MASK_ROLE:
                decoded = self._load_mask(role)
                image_content = self.read_content(IMAGE_ROLE)
                if not self.predictions.is_prediction(decoded, file, image_content, has_classes):
                    masks.manual.append(decoded)
                elif self.accepted_masks and is_accepted(decoded, file, image_content, self.accepted_masks):
                    masks.accepted.append(decoded)
                else:
                    masks.predicted.append(decoded)
        return masks

    def _load_mask(self, role: str) -> DecodedMask:
        file = self.files[role]
        if isinstance(file.annotation, Annotation):
            return rasterize_annotation(file.annotation, file.name, self.decoded_image.height, self.decoded_image.width)
        if isinstance(file.annotation, ClassEncoding):
            return decode_class_mask(self.read_content(role), file.name, file.annotation)
        return decode_mask(self.read_content(role), file.name, self.parameters.lesion)


class ArrayImage(SourceImage):
    """An image that is given as an 8-bit (H, W, 3) array, and has no files."""

    def __init__(
        self, rgb: np.ndarray, parameters: Parameters, outputs: Mapping[str, Output], custom_steps: CustomSteps
    ) -> None:
        super().__init__({}, parameters, outputs, custom_steps=custom_steps)
        decoded = DecodedArray(rgb)
        self._decoded = resize_to_square(decoded, parameters.size, parameters.resample), decoded


def compute_channels(
    rgb: np.ndarray, *, angle: float | None = None, channels: Iterable[ChannelLike] = ()
) -> dict[str, Any]:
    """Compute every channel of an image, without resizing it.

    Parameters
    ----------
    rgb : ndarray of uint8, shape (H, W, 3)
        The image, of any size.
    angle : float, optional
        The projection angle of the intrinsic image, in degrees. By default it is found by entropy minimization.
    channels : iterable of Channel, callable or str, optional
        Custom channels to compute too.

    Returns
    -------
    dict
        float32 arrays by channel name, laid out as in a store. ``rgb`` (in 0..1) and ``sa`` have shape (3, H, W).
        ``r_norm``, ``v_star``, ``intrinsic``, ``gray`` and ``corrected_v`` have shape (H, W). ``angle`` is a float.

    Examples
    --------
    >>> compute_channels(np.full((4, 6, 3), 51, np.uint8))["v_star"].shape
    (4, 6)
    """
    rgb = validate_rgb(rgb)
    outputs = BUILT_IN | declare_channels(channels, versioned=False)
    image = wrap_working_image(rgb, Parameters("folder", angle=angle), outputs)
    values = {}
    for name, output in outputs.items():
        if RGB in (name, *output.needs):
            values[name] = (
                image.compute_output(name) if output.shape == () else _scale_channel(image.compute_output(name), output)
            )
    return values


def wrap_working_image(rgb: np.ndarray, parameters: Parameters, outputs: Mapping[str, Output]) -> SourceImage:
    """Return a `SourceImage` whose working image is the 8-bit (H, W, 3) `rgb`, without resizing."""
    image = SourceImage({}, parameters, outputs)
    image.values[RGB] = np.moveaxis(rgb, 2, 0)
    return image


def format_changed_file_error(name: str) -> str:
    return f"{name} has changed since the store was built. Run `prep build`, or pass the store's original `source=`."


def to_float16(values: np.ndarray) -> np.ndarray:
    """Return ``values.astype(float32).astype(float16)``, for finite values within the range of float16.

    NumPy's cast is not vectorized, and takes longer than computing most channels.
    """
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    return _round_to_float16_bits(flat).view(np.float16).reshape(values.shape)


def compute_rgb(image: SourceImage) -> np.ndarray:
    """Return the 8-bit (3, h, w) working image."""
    return np.moveaxis(image.working_pixels, 2, 0)


def describe_image(image: SourceImage) -> dict[str, Any]:
    """Return the fields of the image's `Row` that are derived with the ``rgb`` output."""
    return {
        "height": image.decoded_image.height,
        "width": image.decoded_image.width,
        "crop": tuple(image.frame.crop) if image.frame.is_cropped else (),
        # Of the original, so that it matches the same image in a store with other steps.
        "perceptual_hash": compute_perceptual_hash(image.original_pixels),
    }


def compute_projection_angle(image: SourceImage) -> float:
    """Return the store's fixed angle in degrees, or else the angle of minimum entropy."""
    fixed_angle = image.parameters.angle
    return find_invariant_angle(image.rgb) if fixed_angle is None else float(fixed_angle)


def plot_angle_histogram(axes: Any, angles: np.ndarray) -> None:
    """Plot `angles` as the paper's line angles, 1..180. A stored angle has 180 added if its direction was reversed."""
    groups = [(angles[selected] - 1) % 180 + 1 for selected in (angles <= 180, angles > 180)]
    axes.hist(groups, np.arange(0, 181, 3) + 0.5, stacked=True, label=["as found", "rotated by 180°"])
    axes.set(xlabel="Projection angle (degrees)", ylabel="Images", xlim=(0, 181), xticks=range(0, 181, 30))
    axes.set_title(f"Angles of minimum entropy in {len(angles)} images", fontsize=10)
    axes.legend(frameon=False)


def compute_mask(image: SourceImage) -> np.ndarray:
    """Return the boolean (h, w) foreground of the ground truth, which is empty if the image has none."""
    frame = image.frame
    if image.ground_truth is None:
        return np.zeros(frame.content.shape, bool)
    cropped = image.ground_truth.rle_mask.to_cropped(frame.crop)
    return cropped.to_resized_array(*frame.content.shape, image.parameters.resample)


def compute_class_masks(image: SourceImage) -> np.ndarray:
    """Return the uint8 (K, h, w) array of `Segmentation.to_resized_array`, which is 0 if the image has no mask."""
    frame = image.frame
    classes = image.parameters.target_classes
    if image.segmentation is None:
        return np.zeros((len(classes.names), *frame.content.shape), np.uint8)
    cropped = image.segmentation.to_cropped(frame.crop)
    return cropped.to_resized_array(*frame.content.shape, image.parameters.resample, classes.overlap)


def compute_native_class_masks(image: SourceImage) -> str:
    """Return the `Segmentation` at native size as text, or "" if the image has no mask."""
    return image.segmentation.to_text() if image.segmentation else ""


def describe_mask(image: SourceImage) -> dict[str, Any]:
    """Return the fields of the image's `Row` that are derived with the ``mask`` output."""
    truth = image.ground_truth
    return {
        "has_mask": truth is not None,
        "is_mask_accepted": bool(image.masks.accepted),
        "mask_polarity": truth.polarity if truth else "",
        "mask_orientation": truth.orientation if truth else "",
        "mask_values": ",".join(truth.values) if truth else "",
    }


def compute_native_mask(image: SourceImage) -> str:
    """Return the ground truth at native size as RLE text, or "" if the image has none."""
    return image.ground_truth.rle_mask.to_text() if image.ground_truth else ""


def compute_features(image: SourceImage, use_prediction: bool = False) -> np.ndarray:
    from dermprep.pipeline.features.low_level import compute_stored_features

    return compute_stored_features(*image.get_feature_inputs(use_prediction))


def compute_predicted_features(image: SourceImage) -> np.ndarray:
    return compute_features(image, use_prediction=True)


def _scale_channel(values: np.ndarray, output: Output) -> np.ndarray:
    channel = np.ascontiguousarray(values, np.float32)
    return channel if output.scale.divisor == 1 else channel / np.float32(output.scale.divisor)


@jit_compile
def _round_to_float16_bits(values: np.ndarray) -> np.ndarray:
    out = np.empty(len(values), np.uint16)
    bits = values.view(np.int32)
    for i in range(len(values)):
        magnitude = np.int32(bits[i] & 0x7FFFFFFF)
        # Rebias the exponent, and round half to even.
        normal = np.int32(magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13
        subnormal = np.int32(np.rint(min(abs(values[i]), np.float32(1)) * np.float32(2**24)))
        out[i] = (subnormal if magnitude < 0x38800000 else normal) | ((bits[i] >> 16) & 0x8000)
    return out
