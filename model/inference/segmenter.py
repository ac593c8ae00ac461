"""`Segmenter`, which combines preprocessing, networks and post-processing. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dermprep.model.data.samples import Sample, read_values
from dermprep.model.inference.crops import (
    choose_second_pass_region,
    combine_passes,
    get_prompt_region,
    parse_box,
    restrict_to_box,
    unite_predictions,
)
from dermprep.model.inference.prediction import Prediction
from dermprep.model.runs.postprocessing import OUTLINE_STYLES, PostProcessing
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.images.frame import Box, Frame
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.preprocess import Preprocessed, Preprocessing, Preprocessor
from dermprep.pipeline.outputs.regions import preprocess_region
from dermprep.pipeline.outputs.source_image import SourceImage
from dermprep.pipeline.outputs.spec import ArraySpec, Parameters
from dermprep.pipeline.outputs.step_registry import StepsLike, declare_steps, select_custom_steps
from dermprep.pipeline.progress import SILENT, Progress

if TYPE_CHECKING:
    from dermprep.model.runs.run import Run

type Runs = Sequence[Run]  # evaluated lazily, so `inspect.signature` works without importing torch

DEFAULT_OUTLINE = "typical"
STORE_BATCH_SIZE = 8

# Maps a batch of each channel's stored values to (N, maps, S, S) probabilities. There are three maps, for the
# tight, typical and loose mask styles, or else one for each class. A last map for box prompts may follow.
type Backend = Callable[[Mapping[str, np.ndarray]], np.ndarray]


class SegmenterSpec(Struct, frozen=True, kw_only=True):
    """Everything that defines a segmenter except its networks. An ONNX file stores it as JSON metadata."""

    channels: tuple[str, ...]
    parameters: Parameters
    outputs: dict[str, ArraySpec]
    has_styles: bool
    has_box_output: bool = False
    post_processing: PostProcessing
    members: list[tuple[str, bool]]  # each network's weights digest, and whether it uses test-time augmentation

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.parameters, self.outputs)

    @property
    def model_id(self) -> str:
        """A digest that is equal for segmenters with equal masks. Classifiers store it, so it must not change."""
        settings = self.post_processing
        optional_values = (settings.style, settings.min_peak) if settings.style or settings.min_peak else ()
        values = (settings.flips, settings.threshold, settings.cleanup, *optional_values)
        return compute_value_digest(sorted(self.members), (*values, "second_pass") if settings.second_pass else values)

    def select_second_pass(self, second_pass: bool | None) -> SegmenterSpec:
        """Return the spec with or without a second pass. None keeps the run's setting."""
        if second_pass is None:
            return self
        return replace(self, post_processing=replace(self.post_processing, second_pass=second_pass))

    def select_outline(self, outline: str) -> SegmenterSpec:
        """Return the spec whose post-processing has the mask style named `outline`."""
        if outline not in OUTLINE_STYLES:
            raise DermprepError(f"`outline={outline!r}` must be one of {', '.join(OUTLINE_STYLES)}.")
        style = OUTLINE_STYLES[outline]
        if style is None:
            return self
        if not self.has_styles:
            raise DermprepError(
                f"`outline={outline!r}` is unavailable: this network was trained with one style of mask. Train another "
                "with the default recipe, or fit this one to your masks with `dermprep calibrate`."
            )
        return replace(self, post_processing=replace(self.post_processing, style=style))


class Segmenter:
    """A trained segmentation model with its preprocessing and post-processing. It is thread-safe.

    Create one with `load`.

    Attributes
    ----------
    channels : tuple of str
        The names of the input channels.
    post_processing : PostProcessing
        The mask style, threshold and cleanup.
    runs : sequence of Run
        The training runs of the ensemble. It is empty for an ONNX file.

    Examples
    --------
    >>> from dermprep.model import load
    >>> "rgb" in load("runs/isic-default").channels
    True
    """

    def __init__(
        self,
        spec: SegmenterSpec,
        backend: Backend,
        channels: Iterable[ChannelLike] = (),
        runs: Runs = (),
        preprocess: StepsLike | None = None,
    ) -> None:
        self.runs = runs
        self.spec = spec
        self.backend = backend
        self.channels = spec.channels
        self.post_processing = spec.post_processing
        self.classes = spec.parameters.target_classes
        steps = declare_steps(preprocess)
        self.requested_steps = [step.record for step in steps]
        self.preprocessor = Preprocessor(spec.parameters, channels, select_custom_steps(steps))

    def predict(self, rgb: np.ndarray, box: Sequence[float] | None = None) -> Prediction:
        """Segment one image.

        Parameters
        ----------
        rgb : ndarray of uint8, shape (H, W, 3)
            The image, with its EXIF orientation already applied.
        box : sequence of float, optional
            A box prompt around the lesion: (x_min, y_min, x_max, y_max) in pixels, with exclusive maxima.

        Returns
        -------
        Prediction
            The mask and probabilities, of shape (H, W).

        Examples
        --------
        >>> import numpy as np
        >>> from dermprep.model import load
        >>> load("runs/isic-default").predict(np.full((60, 80, 3), 180, np.uint8)).mask.shape
        (60, 80)
        """
        image = self.preprocessor.open_image(rgb)
        boxes = [] if box is None else [parse_box(box, image.decoded_image.height, image.decoded_image.width)]
        return self.predict_sources([image], [boxes])[0]

    def preprocess_source(self, image: SourceImage) -> Preprocessed:
        """Return the channels of the whole `image`, which caches them."""
        return self.preprocessor.preprocess_image(image, self.channels)

    def predict_sources(
        self, images: Sequence[SourceImage], boxes: Sequence[Sequence[Box]] | None = None
    ) -> list[Prediction]:
        """Segment `images` in batches. `boxes` has each image's prompts, if any, whose masks are united."""
        pairs = list(zip(images, boxes or [()] * len(images), strict=True))
        unprompted = iter(self._predict_unprompted([image for image, prompts in pairs if not prompts]))
        return [self._predict_prompted(image, prompts) if prompts else next(unprompted) for image, prompts in pairs]

    def predict_preprocessed(self, images: Sequence[Preprocessed], is_prompted: bool = False) -> list[Prediction]:
        """Run the networks once on `images`, as one batch."""
        if not images:
            return []
        arrays = {name: np.stack([image.values[name] for image in images]) for name in self.channels}
        pairs = zip(images, self.backend(arrays), strict=True)
        return [self._create_prediction(maps, image.frame, is_prompted) for image, maps in pairs]

    def predict_samples(self, samples: Sequence[Sample], progress: Progress = SILENT) -> Iterator[Prediction]:
        """Yield the prediction for each of `samples`, from its stored channels and so with no second pass."""
        for sample, maps in zip(samples, predict_maps(samples, self.backend, self.channels), strict=True):
            yield self._create_prediction(maps, sample.frame)
            progress.advance()

    def _predict_unprompted(self, images: Sequence[SourceImage]) -> list[Prediction]:
        predictions = self.predict_preprocessed(list(map(self.preprocess_source, images)))
        if not self.post_processing.second_pass:
            return predictions
        crops = {
            index: preprocess_region(self.preprocessor, images[index], region, self.channels)
            for index, first in enumerate(predictions)
            if (region := choose_second_pass_region(first))
        }
        for index, second in zip(crops, self.predict_preprocessed(list(crops.values())), strict=True):
            predictions[index] = combine_passes(predictions[index], second)
        return predictions

    def _predict_prompted(self, image: SourceImage, boxes: Sequence[Box]) -> Prediction:
        crops = (preprocess_region(self.preprocessor, image, get_prompt_region(box), self.channels) for box in boxes)
        predictions = (self.predict_preprocessed([crop], is_prompted=True)[0] for crop in crops)
        pairs = zip(predictions, boxes, strict=True)
        return unite_predictions([restrict_to_box(*pair, self.spec.has_box_output) for pair in pairs])

    def _create_prediction(self, maps: np.ndarray, frame: Frame, is_prompted: bool = False) -> Prediction:
        if self.spec.has_box_output:
            maps = maps[-1:] if is_prompted else maps[:-1]
        return Prediction(maps, self.post_processing, frame, self.classes)


def predict_maps(samples: Sequence[Sample], backend: Backend, channels: Sequence[str]) -> Iterator[np.ndarray]:
    """Yield the (maps, S, S) probabilities of each of `samples`, from its stored `channels`."""
    for start in range(0, len(samples), STORE_BATCH_SIZE):
        yield from backend({name: read_values(samples[start : start + STORE_BATCH_SIZE], name) for name in channels})
