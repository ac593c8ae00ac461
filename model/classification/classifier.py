"""The classifier: its fitted parameters, how they score inputs, and the directory in which it is saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType, field

from dermprep.model.classification.covariates import MAX_Z_SCORE, CovariateEncoder
from dermprep.model.classification.inputs import NO_MASKS, Inputs, InputSpec, MaskOrigin
from dermprep.model.data.leakage import ImageIdentity
from dermprep.model.embeddings.outputs import EMBEDDING_VERSION, Embedder, SegmenterReference
from dermprep.model.networks.encoder_spec import EncoderSpec
from dermprep.pipeline.errors import DermprepError, check_format_version
from dermprep.pipeline.features.intuitive import compute_border_distance
from dermprep.pipeline.features.names import BORDER_DISTANCE, HARMONIC_NAMES, INTUITIVE_NAMES, STORED
from dermprep.pipeline.filesystem import StrPath, resolve_location, write_atomically
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.outputs.preprocess import Preprocessing
from dermprep.pipeline.outputs.spec import ArraySpec, Parameters

CLASSIFIER_FORMAT_VERSION = 3
CLASSIFIER_FILE_NAME = "classifier.json"
ENCODER_FILE_NAME = "encoder.safetensors"
NETWORK_FILE_NAME = "network.safetensors"
SEGMENTER_FILE_STEM = "segmenter"

HARMONIC_INDICES = [STORED.index(name) for name in HARMONIC_NAMES]


class LinearSvm(Struct):
    """A linear SVM on handcrafted features, with their standardization. Its training scores have unit variance."""

    feature_names: tuple[str, ...] = field(name="features")
    mean_harmonics: list[float] = field(name="border")  # of the borders of the positive training images
    mean: list[float]
    std: list[float] = field(name="deviation")
    weights: list[float]
    intercept: float
    cost: float

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return the decision score of each row of the stored `features`."""
        return self._compute_z_scores(features).clip(-MAX_Z_SCORE, MAX_Z_SCORE) @ self.weights + self.intercept

    def compute_outlier_scores(self, features: np.ndarray) -> np.ndarray:
        """Return each row's mean squared z-score. They are clipped, so that no single feature dominates."""
        return np.minimum(self._compute_z_scores(features) ** 2, (2 * MAX_Z_SCORE) ** 2).mean(axis=1)

    def _compute_z_scores(self, features: np.ndarray) -> np.ndarray:
        harmonics = features[:, HARMONIC_INDICES]
        distances = compute_border_distance(harmonics, np.zeros(len(features), bool), np.array(self.mean_harmonics))
        return standardize_columns(create_design_matrix(features, self.feature_names, distances), self.mean, self.std)


class Head(Struct, kw_only=True):
    """The linear function that scores one target. In a binary classification, a score above 0 is positive."""

    svm: LinearSvm | None = field(default=None, name="measured")
    embedding_weights: list[float] = field(default_factory=list, name="embedding")  # of the standardized embedding
    intercept: float = 0.0
    calibration: tuple[float, float] | None = field(default=None, name="odds")  # from `fit_platt_scaling`


class OutputLayer(Struct, kw_only=True):
    """An affine map of the heads' scores and the covariates, which is fitted on held-out scores."""

    scales: list[float]  # by target
    offsets: list[float]
    covariate_encoder: CovariateEncoder
    covariate_weights: list[list[float]]  # (targets, encoded covariates)
    log_priors: list[float]  # of the classes in the training set, if they are mutually exclusive; otherwise empty

    def transform_scores(self, scores: np.ndarray, inputs: Inputs) -> np.ndarray:
        scores = scores * self.scales + self.offsets
        if self.covariate_encoder.covariates:
            scores += self.covariate_encoder.encode(inputs.covariates) @ np.transpose(self.covariate_weights)
        return scores


class Model(Struct, kw_only=True):
    """A head for each target, and the standardization of the embeddings that they share."""

    heads: list[Head]
    embedding_mean: list[float] = field(default_factory=list, name="mean")
    embedding_std: list[float] = field(default_factory=list, name="deviation")
    max_outlier_score: float | None = field(default=None, name="strangest")
    output_layer: OutputLayer | UnsetType = UNSET  # UNSET is not encoded, so released classifiers keep their `model_id`

    @property
    def covariate_encoder(self) -> CovariateEncoder:
        return self.output_layer.covariate_encoder if self.output_layer else CovariateEncoder([])

    @property
    def is_multiclass(self) -> bool:
        return bool(self.output_layer and self.output_layer.log_priors)

    def compute_scores(self, inputs: Inputs) -> np.ndarray:
        """Return (images, targets) decision scores, which are NaN for invalid `inputs`.

        If `is_multiclass`, they are logits under equal class priors. Their maximum is the class whose probability is
        highest relative to its prevalence, which is the Bayes decision for balanced accuracy.
        """
        scores = np.zeros((len(inputs), len(self.heads))) if inputs.logits is None else inputs.logits.astype(float)
        if self.heads[0].embedding_weights:
            weights = np.array([head.embedding_weights for head in self.heads], np.float32)
            scores += self.standardize_embeddings(inputs) @ weights.T
        for index, head in enumerate(self.heads):
            scores[:, index] += head.intercept + (head.svm.compute_scores(inputs.features) if head.svm else 0)
        if self.output_layer:
            scores = self.output_layer.transform_scores(scores, inputs)
        return np.where(inputs.is_valid[:, None], scores, np.nan)

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Convert (images, targets) `scores` to probabilities, which assume the training set's prevalence."""
        if self.output_layer and self.is_multiclass:
            return np.exp(compute_log_softmax(scores + self.output_layer.log_priors))
        slopes, offsets = np.array([head.calibration or (np.nan, np.nan) for head in self.heads]).T
        return compute_sigmoid(scores * slopes + offsets)

    def standardize_embeddings(self, inputs: Inputs) -> np.ndarray:
        mean = np.array(self.embedding_mean, np.float32)
        return (inputs.embeddings - mean) / np.array(self.embedding_std, np.float32)

    def compute_outlier_scores(self, inputs: Inputs) -> np.ndarray:
        """Return the mean square of each image's standardized inputs, which is about 1 in the training set."""
        if self.embedding_mean:
            return (self.standardize_embeddings(inputs) ** 2).mean(axis=1)
        svm = self.heads[0].svm
        assert svm is not None
        return svm.compute_outlier_scores(inputs.features)

    def is_outlier(self, inputs: Inputs) -> np.ndarray:
        limit = np.inf if self.max_outlier_score is None else self.max_outlier_score
        return self.compute_outlier_scores(inputs) > limit


class EncoderRecord(Struct, frozen=True):
    """The encoder whose embeddings a classifier was fitted on."""

    name: str
    digest: str
    version: int = EMBEDDING_VERSION  # of the embedding algorithm


class NetworkRecord(Struct, frozen=True, kw_only=True):
    """The network of a fine-tuned classifier, and how the images that it takes are preprocessed."""

    encoder: str
    input_size: int
    digest: str  # of its weights
    parameters: Parameters
    outputs: dict[str, ArraySpec]

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.parameters, self.outputs)


class Classifier(Struct, kw_only=True):
    """The content of ``classifier.json``. Its directory also has copies of the segmenter and the encoder."""

    format_version: int = CLASSIFIER_FORMAT_VERSION
    trained_on: str
    positive: str  # the class of the first head; empty if each head is for one label
    head_indices: dict[str, int] = field(default_factory=dict, name="labels")  # by label, if there are more than two
    features_version: str  # empty if no features are measured
    validation: dict[str, Any]  # its `OverallMetrics`
    model: Model
    training_images: list[ImageIdentity] = field(name="images")
    mask_origin: MaskOrigin = field(default=MaskOrigin(), name="masks")
    encoder: EncoderRecord | None = None
    network: NetworkRecord | None = None
    segmenter: str = ""  # its file name in the directory

    @property
    def model_id(self) -> str:
        """The digest of the fitted parameters, for the provenance of its scores."""
        return compute_digest(msgspec.json.encode(self.model))

    def write_files(self, directory: Path, spec: InputSpec) -> None:
        """Save the classifier in `directory`. The JSON file is written last, so it marks a complete directory."""
        if spec.embedder:
            encoder = spec.embedder.encoder
            self.encoder = EncoderRecord(encoder.name, encoder.digest)
            write_atomically(directory / ENCODER_FILE_NAME, Path(encoder.weights).read_bytes(), sync=True)
        if spec.segmenter:
            self.segmenter = _copy_segmenter(spec.segmenter, directory)
        write_atomically(directory / CLASSIFIER_FILE_NAME, msgspec.json.encode(self), sync=True)

    def load_input_spec(self, directory: Path, device: str | None) -> InputSpec:
        """Return the inputs of the classifier that is saved in `directory`."""
        return InputSpec(
            uses_masks=self.mask_origin != NO_MASKS,
            has_features=bool(self.features_version),
            embedder=self._load_embedder(directory, device),
            segmenter=self._get_segmenter(directory, device),
        )

    def _load_embedder(self, directory: Path, device: str | None) -> Embedder | None:
        """Return the embedder for the encoder in `directory`, after verifying its version and digest."""
        if not self.encoder:
            return None
        if self.encoder.version != EMBEDDING_VERSION:
            raise DermprepError(f"{directory} was fitted on another version of the embeddings. Fit it again.")
        path = directory / ENCODER_FILE_NAME
        if (
            not path.is_file()
            or (encoder := EncoderSpec.from_name(self.encoder.name, path)).digest != self.encoder.digest
        ):
            raise DermprepError(f"{path} is missing or damaged. Restore it, or fit the classifier again.")
        return Embedder(encoder, device)

    def _get_segmenter(self, directory: Path, device: str | None) -> SegmenterReference | None:
        """Return a reference to the segmenter in `directory`, without loading it."""
        if not self.segmenter:
            return None
        return SegmenterReference(
            resolve_location(directory / Path(self.segmenter).name), self.mask_origin.segmenter, device
        )


def load_classifier(path: StrPath) -> tuple[Classifier, Path]:
    """Return the classifier at `path`, which is its directory or its JSON file, and its directory."""
    file = Path(path, CLASSIFIER_FILE_NAME) if Path(path).is_dir() else Path(path)
    try:
        fields = msgspec.json.decode(file.read_bytes(), type=dict)
        check_format_version(file, fields.get("format_version"), CLASSIFIER_FORMAT_VERSION)
        if fields["format_version"] == 1:  # one SVM, with no probabilities
            fields["model"] = {"heads": [{"measured": fields["model"]}]}
        return msgspec.convert(fields, Classifier), file.parent
    except (FileNotFoundError, KeyError, msgspec.DecodeError, msgspec.ValidationError) as error:
        raise DermprepError(f"{file} is not a classifier. Pass a directory from `classify` as `model=`.") from error


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`, without overflow."""
    # Importing SciPy's `expit` would add 0.19 s to `apply_classifier`.
    return (1 + np.tanh(logits / 2)) / 2


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-probabilities for `logits`, whose last axis has the classes."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def create_design_matrix(features: np.ndarray, names: Sequence[str], border_distances: np.ndarray) -> np.ndarray:
    """Return the columns `names`. The intuitive features are heavy-tailed ratios, so they are log-transformed."""
    column_indices = {name: index for index, name in enumerate((*STORED, BORDER_DISTANCE))}
    design_matrix = np.column_stack([features, border_distances])[:, [column_indices[name] for name in names]]
    is_ratio = [name in (*INTUITIVE_NAMES, BORDER_DISTANCE) for name in names]
    design_matrix[:, is_ratio] = np.log(design_matrix[:, is_ratio] + 1e-3)
    return design_matrix


def standardize_columns(design_matrix: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """Return z-scores. A NaN feature is imputed with the training mean."""
    return np.nan_to_num((design_matrix - mean) / std)


def _copy_segmenter(segmenter: SegmenterReference, directory: Path) -> str:
    """Copy the files that inference needs, and return the copy's name."""
    if (path := Path(segmenter.path)).is_file():
        write_atomically(directory / f"{SEGMENTER_FILE_STEM}.onnx", path.read_bytes(), sync=True)
        return f"{SEGMENTER_FILE_STEM}.onnx"
    from dermprep.model.runs.run import copy_runs

    copy_runs(segmenter.path, segmenter.weights, directory / SEGMENTER_FILE_STEM)
    return SEGMENTER_FILE_STEM
