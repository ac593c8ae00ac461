"""The store outputs that need a network: a segmenter's masks, and an encoder's embeddings.

`pipeline` stores and verifies them like any other output. torch is imported only when a network is loaded.
"""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from dermprep.model.networks.encoder_spec import DEFAULT_ENCODER, EncoderSpec
from dermprep.model.runs.layout import resolve_run_location
from dermprep.pipeline.building.plan import ComputeOptions
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE, MASK_ROLE, PREDICTION_ROLE
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.features.low_level import compute_stored_features
from dermprep.pipeline.features.names import STORED
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.outputs.registry import BUILT_IN, FEATURES, NATIVE_MASK
from dermprep.pipeline.outputs.source_image import SourceImage
from dermprep.pipeline.outputs.spec import Output, Retention
from dermprep.pipeline.resources import get_available_memory
from dermprep.pipeline.store.reader import Store

if TYPE_CHECKING:
    from dermprep.model.inference.segmenter import Segmenter
    from dermprep.model.networks.embedder import EmbeddingNetwork

EMBEDDING_VERSION = 1  # increment it whenever an embedding or a fingerprint gets other values
SEGMENTER_MASK = "segmenter_mask"
SEGMENTER_FEATURES = "segmenter_features"
CROP_SCALE = 1.2  # the size of a lesion's crop, relative to its bounding box
MIN_CROP_FRACTION = 0.1  # of the image's height and width
CENTER_WEIGHT_STD = 0.5  # of the Gaussian pooling weights used without a mask; the image's edge is at 1
FINGERPRINT_INPUT_SIZE = 128
CENTER_CROP_BOX = np.array([0.2, 0.2, 0.8, 0.8])
WORKER_MEMORY_BYTES = 1 << 30  # with torch and an encoder
DEFAULT_MAX_WORKER_COUNT = 16  # on a GPU, each worker also takes about 1 GB of its memory
_SEGMENTER_LOCK = threading.Lock()


@dataclass(frozen=True)
class MaskSource:
    """The origin of a lesion mask. Outputs computed on it have `prefix` in their name, and depend on `needs`."""

    prefix: str
    needs: tuple[str, ...]

    def get_mask(self, image: SourceImage) -> np.ndarray | None:
        """Return the boolean mask of `image` at the size at which features are measured, or None if it has none."""
        if SEGMENTER_MASK in self.needs:
            return RunLengthMask.from_text(image.compute_output(SEGMENTER_MASK)).to_resized_array(
                *image.feature_pixels.shape[:2]
            )
        return image.get_feature_inputs(use_prediction=PREDICTION_ROLE in self.needs)[1]


GROUND_TRUTH_SOURCE = MaskSource("", (IMAGE_ROLE, MASK_ROLE, NATIVE_MASK))
PREDICTION_SOURCE = MaskSource("predicted_", (IMAGE_ROLE, PREDICTION_ROLE))  # an output directory of `predict`
SEGMENTER_SOURCE = MaskSource("segmenter_", (IMAGE_ROLE, SEGMENTER_MASK))


@dataclass(frozen=True)
class SegmenterReference:
    """The path and model id of a run or an exported file, from which each worker loads its own segmenter."""

    path: str
    identity: str
    device: str | None
    weights: str | None = None  # the encoder's file, for a shared run

    @classmethod
    def from_path(cls, path: StrPath, device: str | None, weights: StrPath | None = None) -> SegmenterReference:
        """`weights` is ignored unless the model needs that file, because it may be for the embeddings alone."""
        from dermprep.model.inference.loading import load, select_encoder_weights

        weights = select_encoder_weights(path, weights)
        return cls(resolve_run_location(path), load(path, weights=weights, device="cpu").spec.model_id, device, weights)

    def declare_outputs(self) -> list[Output]:
        """Return the output for its mask, which equals that of `predict`, and the output for the features on that."""
        mask = Output(
            name=SEGMENTER_MASK,
            title="Segmenter's mask",
            version=self.identity,
            compute=self._predict_mask,
            needs=(IMAGE_ROLE,),
            dtype="string",
            shape=(),
            retention=Retention.ON_REQUEST,
            is_lossless=True,
        )
        features = Output(
            name=SEGMENTER_FEATURES,
            title="Features on the segmenter's masks",
            version=BUILT_IN[FEATURES].version,
            compute=_compute_segmenter_features,
            needs=SEGMENTER_SOURCE.needs,
            dtype="float64",
            shape=(len(STORED),),
            retention=Retention.ON_REQUEST,
        )
        return [mask, features]

    def load_segmenter(self) -> Segmenter:
        """Return the segmenter, which is loaded once in each process."""
        with _SEGMENTER_LOCK:
            return _load_cached_segmenter(self)

    def _predict_mask(self, image: SourceImage) -> str:
        segmenter = self.load_segmenter()
        segmenter_image = image.copy_with_parameters(segmenter.spec.parameters)
        return segmenter.predict_sources([segmenter_image])[0].rle_mask.to_text()


@dataclass(frozen=True)
class Embedder:
    """Declares the outputs of one encoder.

    An output's shape is taken from `store` if that has the same version. Otherwise the encoder is loaded to find it.
    """

    encoder: EncoderSpec
    device: str | None = None

    @property
    def version(self) -> str:
        return f"{EMBEDDING_VERSION}+{self.encoder.name}+{self.encoder.digest}"

    def declare_image_output(self, store: Store | None = None) -> Output:
        return self._declare_output("embedding", (IMAGE_ROLE,), _embed_source_image, compute_image_embedding, store)

    def declare_lesion_output(self, mask_source: MaskSource, store: Store | None = None) -> Output:
        def embed_with_full_mask(network: EmbeddingNetwork, rgb: np.ndarray) -> np.ndarray:
            return compute_lesion_embedding(network, rgb, np.ones(rgb.shape[:2], bool))

        name = f"{mask_source.prefix}lesion_embedding"
        embed = partial(_embed_source_lesion, mask_source)
        return self._declare_output(name, mask_source.needs, embed, embed_with_full_mask, store)

    def load_network(self) -> EmbeddingNetwork:
        """Return the encoder's network, which is loaded once in each process."""
        from dermprep.model.networks.embedder import get_embedding_network

        return get_embedding_network(self.encoder, self.device)

    def check_weights(self) -> None:
        """Raise unless the weights file has every parameter of the encoder."""
        from dermprep.model.networks.embedder import check_weights_complete

        check_weights_complete(self.load_network(), self.encoder)

    def _declare_output(
        self,
        name: str,
        needs: tuple[str, ...],
        embed_image: Callable[[EmbeddingNetwork, SourceImage], np.ndarray],
        embed_array: Callable[[EmbeddingNetwork, np.ndarray], np.ndarray],
        store: Store | None,
    ) -> Output:
        """`embed_image` computes the output. `embed_array` takes pixels, and is called only to find the shape."""
        if self.encoder.name != DEFAULT_ENCODER:  # so that another encoder does not replace the default one's arrays
            name += "_" + re.sub(r"\W", "_", self.encoder.name)
        stored_spec = store.outputs.get(name) if store else None
        if stored_spec and stored_spec.version == self.version:
            shape = stored_spec.shape
        else:
            self.check_weights()
            shape = embed_array(self.load_network(), np.zeros((32, 32, 3), np.uint8)).shape
        return Output(
            name=name,
            title=name,
            version=self.version,
            compute=partial(self._compute_output, embed_image, shape),
            needs=needs,
            dtype="float32",
            shape=shape,
            retention=Retention.ON_REQUEST,
        )

    def _compute_output(
        self,
        embed_image: Callable[[EmbeddingNetwork, SourceImage], np.ndarray],
        shape: tuple[int, ...],
        image: SourceImage,
    ) -> np.ndarray:
        return np.broadcast_to(embed_image(self.load_network(), image), shape)


def limit_worker_count[Options: ComputeOptions](options: Options) -> Options:
    """Unless `options.workers` is set, set it to the number of workers that can each hold a network in memory."""
    if options.workers:
        return options
    return replace(
        options, workers=max(min(get_available_memory() // WORKER_MEMORY_BYTES, DEFAULT_MAX_WORKER_COUNT), 1)
    )


def compute_image_embedding(network: EmbeddingNetwork, rgb: np.ndarray) -> np.ndarray:
    """Return the 1-D embedding of the uint8 (H, W, 3) image `rgb`, with its center weighted most."""
    levels = network.extract_pooled_features(
        _resize_square(rgb, network.input_size)[None], _create_center_weights(network.input_size)[None]
    )
    return _average_views([level[:, :2] for level in levels])


def compute_lesion_embedding(network: EmbeddingNetwork, rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the 1-D embedding of the lesion in `mask`, from a crop around it and from the whole image `rgb`.

    `mask` is boolean and not empty, and may have another size than `rgb`.
    """
    boxes = (_compute_crop_box(mask), None)
    views = np.stack([_resize_square(rgb, network.input_size, box) for box in boxes])
    weights = np.stack([_resize_square(mask.astype(np.uint8) * 255, network.input_size, box) for box in boxes]) / 255
    return np.concatenate(network.extract_pooled_features(views, weights), axis=2).ravel()


def compute_fingerprint(network: EmbeddingNetwork, rgb: np.ndarray) -> np.ndarray:
    """Return a 1-D embedding that is invariant to flips and 90° rotations, for near-duplicate detection.

    Its first half describes the whole of `rgb`, and its second half the center crop. It uses the early levels, which
    distinguish individual lesions better than the late ones.
    """
    size = network.round_input_size(FINGERPRINT_INPUT_SIZE)
    crops = [_resize_square(rgb, size), _resize_square(rgb, size, CENTER_CROP_BOX)]
    views = np.stack([np.rot90(view, k) for crop in crops for view in (crop, crop[::-1]) for k in range(4)])
    levels = network.extract_pooled_features(
        views, np.broadcast_to(_create_center_weights(size), views.shape[:3]), early_levels_only=True
    )
    halves = (slice(8), slice(8, None))
    return np.concatenate([_average_views([level[half, 1:] for level in levels]) for half in halves])


@lru_cache(2)
def _load_cached_segmenter(reference: SegmenterReference) -> Segmenter:
    from dermprep.model.inference.loading import load
    from dermprep.model.inference.onnx_backend import is_exported

    device = None if is_exported(reference.path) else reference.device
    segmenter = load(reference.path, weights=reference.weights, device=device, threads=1)
    if segmenter.spec.model_id != reference.identity:
        raise DermprepError(f"The segmenter {reference.path} has changed: expected {reference.identity}. Restore it.")
    return segmenter


def _compute_segmenter_features(image: SourceImage) -> np.ndarray:
    return compute_stored_features(image.feature_pixels, SEGMENTER_SOURCE.get_mask(image), predicted=True)


def _embed_source_image(network: EmbeddingNetwork, image: SourceImage) -> np.ndarray:
    return compute_image_embedding(network, image.feature_image.to_array())


def _embed_source_lesion(mask_source: MaskSource, network: EmbeddingNetwork, image: SourceImage) -> np.ndarray:
    mask = mask_source.get_mask(image)
    if mask is None or not mask.any():
        return np.full(1, np.nan)
    return compute_lesion_embedding(network, image.feature_image.to_array(), mask)


def _average_views(levels: list[np.ndarray]) -> np.ndarray:
    """Average each of `levels` over its first axis, and concatenate the flattened results."""
    return np.concatenate([level.mean(axis=0).ravel() for level in levels])


def _create_center_weights(size: int) -> np.ndarray:
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    return np.exp(-(axis**2 + axis[:, None] ** 2) / (2 * CENTER_WEIGHT_STD**2))


def _compute_crop_box(mask: np.ndarray) -> np.ndarray:
    """Return the left, top, right and bottom of the crop around `mask`, as fractions of the image's size."""
    image_size = np.array(mask.shape[::-1])
    coordinates = [np.flatnonzero(mask.any(axis=axis)) for axis in (0, 1)]
    low = np.array([values[0] for values in coordinates]) / image_size
    high = np.array([values[-1] + 1 for values in coordinates]) / image_size
    half_size = ((high - low) * CROP_SCALE).clip(MIN_CROP_FRACTION, 1) / 2
    center = ((low + high) / 2).clip(half_size, 1 - half_size)
    return np.concatenate([center - half_size, center + half_size]).clip(0, 1)


def _resize_square(pixels: np.ndarray, size: int, box: np.ndarray | None = None) -> np.ndarray:
    """Resize `pixels`, or their crop `box` as `_compute_crop_box` returns it, to `size` by `size`."""
    image = Image.fromarray(pixels)
    pixel_box = None if box is None else tuple(box * [*image.size, *image.size])
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, pixel_box))
