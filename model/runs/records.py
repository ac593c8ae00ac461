"""The records in a run's ``run.json`` and ``images.json``. Each ``field(name=...)`` is a stored key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct, field

from dermprep.model.data.leakage import ImageIdentity
from dermprep.model.data.scaling import Scaling
from dermprep.model.recipes import PAPER_RECIPE, PRETRAINED, UNET, Recipe
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.pipeline.outputs.preprocess import Preprocessing
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.outputs.spec import ArraySpec, Parameters, add_dependencies

RUN_FORMAT = 6  # the latest. Formats 2 to 5 lack only keys that have defaults
Fold = tuple[int, int]  # the fold's number, from 1, and the fold count
# The other parameters name the user's paths, columns and annotators.
PUBLIC_PARAMETER_NAMES = ("dataset", "size", "resample", "angle", "preprocess", "aspect", "mask_classes")


class Configuration(Struct, frozen=True, kw_only=True):
    """The settings that determine the trained weights, and how an image is preprocessed for the network."""

    recipe: Recipe
    channels: tuple[str, ...]
    seed: int
    fold: Fold | None
    init: str
    init_digest: str = ""  # of the weights of the `init` run
    weights: str
    keep_patients: bool
    parameters: Parameters
    outputs: dict[str, ArraySpec]
    scaling: Scaling

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.parameters, self.outputs)


class StoreRecord(Struct, frozen=True):
    """A store that a run was trained on. In a shared run, `path` is empty."""

    path: str
    dataset: str


class Provenance(Struct, frozen=True, kw_only=True):
    """The data, device and library versions that a run was trained with."""

    stores: list[StoreRecord]
    data_digest: str = field(name="fingerprint")  # of the training and validation values
    device: str
    versions: dict[str, str]
    is_shared: bool = False  # whether `share` wrote the run. No command writes into such a directory


@dataclass(frozen=True)
class Epoch:
    """One row of ``log.csv``, which `train` passes to `on_epoch`.

    Attributes
    ----------
    epoch : int
        The epoch's number, from 1.
    loss : float
        The mean training loss.
    validation_jaccard : float
        The mean Jaccard index (IoU) on validation, at the network's input size and a threshold of 0.5.
    learning_rate : float
        At the epoch's last step.
    seconds : float
        The duration, including validation.

    Examples
    --------
    >>> vars(Epoch(1, 0.9, 0.7, 0.001, 12.0))
    {'epoch': 1, 'loss': 0.9, 'validation_jaccard': 0.7, 'learning_rate': 0.001, 'seconds': 12.0}
    """

    epoch: int
    loss: float
    validation_jaccard: float
    learning_rate: float
    seconds: float


class OmittedEncoder(Struct, frozen=True):
    """The encoder's tensors that the weights file omits: their keys in the timm model, and `EncoderFile`'s digest."""

    keys: tuple[str, ...]
    digest: str


class TrainingResults(Struct, kw_only=True):
    """The records that training fills in."""

    history: list[Epoch] = []
    best_epoch: int = 0
    weights_digest: str = ""
    omitted_encoder: OmittedEncoder | None = None
    probe_logits: list[float] = field(default_factory=list, name="response")  # identify a custom network's code
    post_processing: PostProcessing | None = None  # set last, when the run is complete


class RunImages(Struct):
    """The images that a run has used. `inherited` is the `training_set` of the run that it was fine-tuned from."""

    train: list[ImageIdentity]
    validation: list[ImageIdentity]
    inherited: list[ImageIdentity]
    calibrated: list[ImageIdentity] = []

    @property
    def training_set(self) -> list[ImageIdentity]:
        """Every image to which the weights or the calibration were fitted."""
        return [*self.train, *self.inherited, *self.calibrated]


def list_public_outputs(outputs: Mapping[str, ArraySpec], channels: Sequence[str]) -> list[str]:
    """Return the names of the `outputs` that inference needs. The version of a mask may name an annotator."""
    return add_dependencies(outputs, [RGB, *channels])


def migrate_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the `fields` of a format 1 ``run.json``, in which the recipe's name implied its other settings."""
    implied = msgspec.to_builtins(PAPER_RECIPE) if fields["recipe"]["name"] == PAPER_RECIPE.name else {}
    recipe = implied | fields["recipe"]
    recipe["network"] = PRETRAINED if recipe["encoder"] else UNET
    return fields | {
        "recipe": recipe,
        "keep_patients": False,
        "stores": [{"path": fields["store"], "dataset": fields["parameters"]["dataset"]}],
        "post_processing": fields.get("finish"),
    }
