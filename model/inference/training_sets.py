"""The anonymized record of a model's training set, with which evaluation detects leakage. Imports no torch."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dermprep.model.data.leakage import ISIC_ID_PATTERN, ImageIdentity
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.predicted_masks import read_training_set, save_training_set

if TYPE_CHECKING:
    from dermprep.model.runs.run import Run


class TrainingSet(Struct, kw_only=True):
    """The images of one run, with ids from `anonymize_id`. `datasets` and `store_paths` have an item per store."""

    datasets: list[str]
    store_paths: list[str]
    keep_patients: bool
    train: list[ImageIdentity]
    validation: list[ImageIdentity]
    inherited: list[ImageIdentity]
    calibrated: list[ImageIdentity]

    @property
    def has_private_images(self) -> bool:
        """Whether `share` has reduced any image to its exact digests."""
        images = (*self.train, *self.validation, *self.inherited, *self.calibrated)
        return not all(image.perceptual_hash for image in images)

    @classmethod
    def from_run(cls, run: Run) -> TrainingSet:
        images = run.read_images()
        return cls(
            datasets=[store.dataset for store in run.provenance.stores],
            store_paths=[store.path for store in run.provenance.stores],
            keep_patients=run.configuration.keep_patients,
            train=_anonymize_images(images.train),
            validation=_anonymize_images(images.validation),
            inherited=_anonymize_images(images.inherited),
            calibrated=_anonymize_images(images.calibrated),
        )


def anonymize_id(image_id: str) -> str:
    """Replace an id, which may name a patient, by its digest. A public ISIC id in it is kept for matching."""
    return " ".join([compute_value_digest(image_id), *ISIC_ID_PATTERN.findall(image_id.upper())])


def _anonymize_images(images: Sequence[ImageIdentity]) -> list[ImageIdentity]:
    return [image if image.is_anonymized else replace(image, id=anonymize_id(image.id)) for image in images]


def register_training_sets(model_id: str, runs: Sequence[Run], directory: Path | None = None) -> None:
    """Store the training sets of the model `model_id`, without their paths, for scoring its masks later.

    `runs` is empty for an ONNX file, whose training sets are known only if this user exported it.
    """
    content = read_training_set(model_id)
    if runs and not content:
        with suppress(FileNotFoundError):  # a run can predict without its images.json
            content = msgspec.json.encode([replace(TrainingSet.from_run(run), store_paths=[]) for run in runs])
    if content:
        save_training_set(model_id, content, directory)


def decode_training_sets(content: bytes) -> list[TrainingSet]:
    """Decode what `register_training_sets` stored. Missing or damaged `content` gives an empty list."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(content, type=list[TrainingSet])
    return []
