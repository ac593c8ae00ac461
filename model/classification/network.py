"""The network of a fine-tuned classifier: saving it, loading it, and computing a classifier's inputs with it."""

from collections.abc import Sequence
from copy import replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from dermprep.model.classification.classifier import NETWORK_FILE_NAME, Classifier, NetworkRecord
from dermprep.model.classification.inputs import Inputs
from dermprep.model.data.samples import Sample, read_values
from dermprep.model.devices import choose_device, to_device
from dermprep.model.networks.image_classifier import ImageClassifier
from dermprep.model.networks.weights import load_tensors, read_stored_digest, save_tensors
from dermprep.model.runs.records import PUBLIC_PARAMETER_NAMES, Configuration
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.outputs.spec import Parameters
from dermprep.pipeline.progress import Progress

INFERENCE_BATCH_SIZE = 8


def save_network(directory: Path, network: ImageClassifier, configuration: Configuration) -> NetworkRecord:
    """Write the weights in a classifier's `directory`, and return their record."""
    return NetworkRecord(
        encoder=configuration.recipe.encoder,
        input_size=configuration.recipe.input_size,
        digest=save_tensors(directory / NETWORK_FILE_NAME, network.state_dict()),
        parameters=Parameters(**{name: getattr(configuration.parameters, name) for name in PUBLIC_PARAMETER_NAMES}),
        outputs=configuration.outputs,
    )


def load_network(classifier: Classifier, directory: Path, device: str | None) -> ImageClassifier:
    """Return the network of the fine-tuned `classifier` in `directory`, on `device` in evaluation mode."""
    record = classifier.network
    assert record is not None
    path = directory / NETWORK_FILE_NAME
    weights = load_tensors(path) if path.is_file() else None
    if weights is None or read_stored_digest(path) != record.digest:
        raise DermprepError(f"{path} is missing, or is from another classifier. Restore it, or fit again.")
    with torch.random.fork_rng([]):  # initialization would advance the caller's generator
        network = ImageClassifier(record.encoder, len(classifier.model.heads), record.input_size)
    network.load_state_dict(weights)
    return to_device(network, choose_device(device)).eval()


def compute_network_inputs(
    network: ImageClassifier, samples: Sequence[Sample], inputs: Inputs, progress: Progress
) -> Inputs:
    """Return `inputs` with the logits and embeddings of `network` for `samples`."""
    progress.start("Classifying", len(samples))
    results = []
    for batch in batched(samples, INFERENCE_BATCH_SIZE, strict=False):
        results.append(network.predict_images(read_values(batch, RGB)))
        progress.advance(len(batch))
    progress.finish()
    logits, embeddings = map(np.concatenate, zip(*results, strict=True))
    return replace(inputs, embeddings=embeddings, logits=logits)
