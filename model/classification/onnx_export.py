"""Writing a fine-tuned classifier as one ONNX file, from pixels and covariates to calibrated probabilities."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from dermprep.model.classification.classifier import Classifier, Model, load_classifier
from dermprep.model.classification.covariates import MAX_Z_SCORE, Covariate
from dermprep.model.classification.inputs import Inputs
from dermprep.model.classification.network import load_network
from dermprep.model.inference.onnx_backend import CLASSIFIER_METADATA_KEY, OnnxBackend
from dermprep.model.inference.onnx_export import check_export_error, serialize_module
from dermprep.model.networks.image_classifier import ImageClassifier
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.provenance.outputs import write_output

CLASSIFIER_EXPORT_FORMAT_VERSION = 1
OUTPUT_NAMES = ("probabilities", "scores", "is_outlier")
COVARIATE_INPUT_PREFIX = "covariate_"
_EXAMPLE_IMAGE_COUNT = 3


def export_classifier(path: StrPath, out: StrPath, overwrite: bool) -> Path:
    """Write the classifier at `path` to `out`, if ONNX Runtime reproduces the probabilities of `apply_classifier`."""
    classifier, directory = load_classifier(path)
    if not classifier.network:
        raise DermprepError(f"{path} is not fine-tuned. Only a classifier from `classify --fine-tune` is exported.")
    model = classifier.model
    network = load_network(classifier, directory, "cpu")
    size = classifier.network.parameters.size
    images = np.stack([generate_lesion(seed, size, size)[0] for seed in range(_EXAMPLE_IMAGE_COUNT)])
    images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    arrays = {RGB: images.astype(np.float32) / 255}
    values = {}
    for covariate in model.covariate_encoder.covariates:
        values[covariate.name], arrays[COVARIATE_INPUT_PREFIX + covariate.name] = _create_example_values(covariate)
    logits, embeddings = network.predict_images(images)
    scores = model.compute_scores(Inputs(np.empty((len(images), 0)), embeddings, values, logits))

    tensors = {name: torch.from_numpy(array[:2]) for name, array in arrays.items()}
    module = ClassifierModule(network, model)
    content = serialize_module(module, tensors, OUTPUT_NAMES, CLASSIFIER_METADATA_KEY, _create_metadata(classifier))
    (actual,) = OnnxBackend(content, 0).session.run([OUTPUT_NAMES[0]], arrays)
    check_export_error(actual, model.compute_probabilities(scores))
    write_output(out, content, "export", overwrite=overwrite, model_id=classifier.model_id)
    return Path(out)


class ClassifierModule(nn.Module):
    """The module that is traced: `network`, followed by the arithmetic of `model` in torch."""

    def __init__(self, network: ImageClassifier, model: Model) -> None:
        super().__init__()
        self.network = network
        self.model = model

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Map RGB in [0, 1], followed by a tensor for each covariate, to the tensors of `OUTPUT_NAMES`."""
        model = self.model
        rgb, *columns = inputs
        logits, embeddings = self.network.average_flips(rgb)
        scores = logits + torch.tensor([head.intercept for head in model.heads])
        if layer := model.output_layer:
            scores = scores * torch.tensor(layer.scales) + torch.tensor(layer.offsets)
            if columns:
                pairs = zip(layer.covariate_encoder.covariates, columns, strict=True)
                encoded = torch.cat([_encode_covariate(*pair) for pair in pairs], dim=1)
                scores = scores + encoded @ torch.tensor(layer.covariate_weights).T
        if layer and model.is_multiclass:
            probabilities = (scores + torch.tensor(layer.log_priors)).softmax(dim=1)
        else:
            slopes, offsets = torch.tensor([head.calibration for head in model.heads]).unbind(dim=1)
            probabilities = (scores * slopes + offsets).sigmoid()
        assert model.max_outlier_score is not None
        z_scores = (embeddings - torch.tensor(model.embedding_mean)) / torch.tensor(model.embedding_std)
        return probabilities, scores, z_scores.square().mean(dim=1) > model.max_outlier_score


def _encode_covariate(covariate: Covariate, column: Tensor) -> Tensor:
    """`Covariate.encode` for numbers with NaN, or for indices of the categories with -1, where a value is missing."""
    if covariate.categories is None:
        z_scores = ((column - covariate.mean[0]) / covariate.std).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        return torch.where(column.isnan(), 0, z_scores)[:, None]
    table = torch.tensor(covariate.encode(np.array(["", *covariate.categories])).tolist(), dtype=torch.float32)
    return table.index_select(0, column + 1)


def _create_example_values(covariate: Covariate) -> tuple[np.ndarray, np.ndarray]:
    """Return `_EXAMPLE_IMAGE_COUNT` values, one of them missing, for `Covariate.encode` and for the graph."""
    if covariate.categories is None:
        numbers = (covariate.mean[0] + covariate.std * np.array([np.nan, -1, 9])).astype(np.float32)
        return numbers.astype(float), numbers
    indices = np.minimum([-1, 0, 1], len(covariate.categories) - 1, dtype=np.int64)
    return np.array([*covariate.categories, ""])[indices], indices


def _create_metadata(classifier: Classifier) -> Mapping[str, object]:
    """Describe the graph's inputs and outputs. Nothing identifies a training image."""
    assert classifier.network is not None
    names = {index: label for label, index in classifier.head_indices.items()}
    names |= {0: classifier.positive} if classifier.positive else {}
    return {
        "format_version": CLASSIFIER_EXPORT_FORMAT_VERSION,
        "model_id": classifier.model_id,
        "labels": [names[index] for index in sorted(names)],
        "multiclass": classifier.model.is_multiclass,
        "covariates": {item.name: item.categories for item in classifier.model.covariate_encoder.covariates},
        "parameters": msgspec.to_builtins(classifier.network.parameters),
    }
