"""Training recipes, and their input size and epoch count for a device and a store. This does not import torch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.masks.spec import MaskClasses
from dermprep.pipeline.outputs.preprocess import Preprocessing

DEFAULT_RECIPE = "default"
UNET = "unet"
PRETRAINED = "pretrained"
STYLE_COUNT = 3  # tight, typical and loose masks
INPUT_SIZE_MULTIPLE = 32
MAX_EPOCH_COUNT = 60
BOX_CROP_SCALE = 1.6  # a box prompt is a crop of this many times the box's width and height, stretched to a square
MAX_BOX_ERROR = 0.15  # of each edge of a box prompt, as a fraction of the box's width or height
NETWORK_OPTIONS = ("network", "encoder", "width")
RECIPE_OPTIONS = (*NETWORK_OPTIONS, "epochs", "batch_size", "learning_rate", "input_size")  # a user may override these

# Training images processed in one run, by hardware type. On a CPU, this is about half an hour of 2 cores.
_IMAGE_BUDGETS = {"float32": 24_000, "bfloat16": 44_000, "mps": 44_000, "cuda": 80_000}


class Recipe(Struct, frozen=True, kw_only=True):
    """The network and hyperparameters of a run. Each ``field(name=...)`` is a stored key of ``run.json``.

    Attributes
    ----------
    network
        A key of `NETWORKS`, or the ``module:function`` of a custom network.
    encoder
        The timm model of the pretrained network.
    width
        The filter count of the plain U-Net's first level.
    style_count
        The mask styles for which the network has an output channel. It is 1 with several classes.
    class_count, classes_overlap
        The mask classes, each with an output channel, and whether a pixel can have several.
    loss, optimizer, augmentation
        Keys of `LOSSES`, `OPTIMIZERS` and `AUGMENTATIONS`.
    input_size, epochs
        If 0, `resolve_recipe` chooses the value.
    budget_multiplier
        Scales the hardware's image budget, from which `epochs` follows.
    reduced_size_fraction
        Progressive resizing: this initial fraction of the epochs runs at about two thirds of `input_size`.
    low_resolution_fraction
        The first of those epochs, as a fraction of all, run at half of `input_size` with their own schedule.
    trains_depthwise
        Whether the encoder's depthwise convolutions are trained. Their gradients are slow on a CPU.
    refines_with_channels
        Whether the U-Net sees only RGB, and the other channels feed a separate `ChannelRefiner`.
    adapter_rank
        If not 0, the encoder is frozen, and low-rank adapters of this rank are trained.
    trains_on_crops
        Whether augmentation samples from the store's resolution, and the run learns box prompts and a second pass.
    balances_stores
        Whether a small store is oversampled, and mask styles are assigned within each store.
    fine_tuning_lr_multiplier
        Scales `learning_rate` when `train` is given `init`.
    upscales_input
        Whether the input of a pretrained encoder is upscaled, because its feature maps are coarse.
    max_size_without_cuda
        Without CUDA, a larger store is downscaled to this size.
    tta_view_count
        The flips that test-time augmentation averages. The first two are the image and its 180-degree rotation.
    tta_by_default
        If false, test-time augmentation is used only where validation shows a significant gain.
    """

    name: str
    network: str
    encoder: str = ""
    width: int = 0
    style_count: int = field(default=1, name="styles")
    class_count: int = 1
    classes_overlap: bool = False
    loss: str = "jaccard_and_cross_entropy"
    optimizer: str = field(default="adamw", name="optimiser")
    augmentation: str = "strong"
    input_size: int = 0
    epochs: int = 0
    batch_size: int = 16
    learning_rate: float = 1e-3
    budget_multiplier: float = field(default=1.0, name="budget_share")
    reduced_size_fraction: float = field(default=0.0, name="coarse_share")
    low_resolution_fraction: float = field(default=0.0, name="sprint_share")
    trains_depthwise: bool = True
    refines_with_channels: bool = False
    adapter_rank: int = 0
    trains_on_crops: bool = False
    balances_stores: bool = False
    fine_tuning_lr_multiplier: float = field(default=0.25, name="fine_tuning_share")
    upscales_input: bool = field(default=True, name="enlarges")
    max_size_without_cuda: int | None = field(default=128, name="largest_without_cuda")
    tunes_post_processing: bool = True
    tta_view_count: int = field(default=4, name="views")
    tta_by_default: bool = field(default=True, name="needs_flips")
    scores_at_native_size: bool = True

    @property
    def mask_output_count(self) -> int:
        return self.style_count * self.class_count

    @property
    def has_box_output(self) -> bool:
        """Whether the network has a last output for crops that are box prompts."""
        return self.trains_on_crops and self.class_count == 1 and self.network == PRETRAINED

    @property
    def output_count(self) -> int:
        return self.mask_output_count + self.has_box_output

    @property
    def has_custom_network(self) -> bool:
        return ":" in self.network

    @property
    def network_description(self) -> str:
        return {UNET: f"{self.width}-wide U-Net", PRETRAINED: self.encoder}.get(self.network, self.network)


PAPER_RECIPE = Recipe(
    name="paper",
    network=UNET,
    width=64,
    loss="dice",
    optimizer="sgd",
    augmentation="flips_and_rotations",
    epochs=100,
    batch_size=40,
    fine_tuning_lr_multiplier=1.0,
    max_size_without_cuda=None,
    tunes_post_processing=False,
    scores_at_native_size=False,
)
RECIPES = {
    DEFAULT_RECIPE: Recipe(
        name=DEFAULT_RECIPE,
        network=PRETRAINED,
        encoder="vit_small_patch14_dinov2.lvd142m",
        style_count=STYLE_COUNT,
        augmentation="other_clinics",
        batch_size=8,
        learning_rate=1.5e-3,
        reduced_size_fraction=0.7,
        refines_with_channels=True,
        tta_view_count=2,
        tta_by_default=False,
    ),
    "general": Recipe(
        name="general",
        network=PRETRAINED,
        encoder="vit_small_patch14_dinov2.lvd142m",
        style_count=STYLE_COUNT,
        augmentation="all_scales",
        batch_size=8,
        learning_rate=1.5e-3,
        reduced_size_fraction=0.7,
        refines_with_channels=True,
        adapter_rank=24,
        trains_on_crops=True,
        balances_stores=True,
        tta_view_count=2,
    ),
    "fast": Recipe(
        name="fast",
        network=PRETRAINED,
        encoder="convnext_atto.d2_in1k",
        style_count=STYLE_COUNT,
        augmentation="other_clinics",
        learning_rate=3e-3,
        budget_multiplier=1.1,
        reduced_size_fraction=0.77,
        low_resolution_fraction=0.4,
        trains_depthwise=False,
        upscales_input=False,
        tta_view_count=2,
    ),
    "scratch": Recipe(name="scratch", network=UNET, width=16, style_count=STYLE_COUNT, learning_rate=3e-3),
    "paper": PAPER_RECIPE,
}


def get_recipe(name: str) -> Recipe:
    """Return the recipe `name` from `RECIPES`."""
    if name not in RECIPES:
        raise DermprepError(f"There is no recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return RECIPES[name]


def override_recipe(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Validate and apply `overrides`, whose keys are among `RECIPE_OPTIONS`."""
    for name, value in overrides.items():
        if not isinstance(value, str) and not value > 0:
            raise DermprepError(f"`{name}={value}` must be above 0.")
    if "network" in overrides:
        if "encoder" in overrides or "width" in overrides:
            raise DermprepError(
                f"`encoder=` and `width=` are for built-in networks. Omit them with `network={overrides['network']!r}`."
            )
        # No progressive resizing: a custom network may accept only one input size.
        recipe = replace(recipe, encoder="", width=0, style_count=1, reduced_size_fraction=0.0)
    elif "encoder" in overrides:
        recipe = replace(recipe, network=PRETRAINED)
    if "width" in overrides and recipe.network != UNET:
        raise DermprepError(
            f"`width={overrides['width']}` applies to the plain U-Net. Use `recipe='scratch'` or `recipe='paper'`."
        )
    return replace(recipe, **overrides)


def adapt_to_classes(recipe: Recipe, classes: MaskClasses) -> Recipe:
    """Return `recipe` with an output for each of `classes`. Mask styles describe one lesion's contour, so they go."""
    if len(classes.names) == 1:
        return recipe
    return replace(recipe, style_count=1, class_count=len(classes.names), classes_overlap=classes.overlap)


def resolve_recipe(recipe: Recipe, hardware_type: str, store_size: int, image_count: int) -> Recipe:
    """Fill in `input_size` and `epochs` where they are 0.

    Parameters
    ----------
    hardware_type
        From `get_hardware_type`.
    store_size
        The height and width of the store's images.
    image_count
        The number of training images.
    """
    size = store_size
    if recipe.max_size_without_cuda and hardware_type != "cuda":
        size = min(size, recipe.max_size_without_cuda)
    if recipe.encoder and recipe.upscales_input:
        size = max(size, 224) if hardware_type == "cuda" else size * 5 // 4
    size = recipe.input_size or _round_up_size(size)
    if size % INPUT_SIZE_MULTIPLE:
        raise DermprepError(
            f"`input_size={size}` must be a multiple of {INPUT_SIZE_MULTIPLE}, such as {_round_up_size(size)}."
        )
    image_budget = int(_IMAGE_BUDGETS[hardware_type] * recipe.budget_multiplier)
    epochs = recipe.epochs or min(max(image_budget // image_count, 1), MAX_EPOCH_COUNT)
    return replace(recipe, input_size=size, epochs=epochs)


def _round_up_size(size: int) -> int:
    return math.ceil(size / INPUT_SIZE_MULTIPLE) * INPUT_SIZE_MULTIPLE


def list_departures(recipe: Recipe, preprocessing: Preprocessing, channels: Sequence[str]) -> list[str]:
    """List each way in which a run of the `paper` recipe, or its store, departs from the paper."""
    if recipe.name != PAPER_RECIPE.name:
        return []
    settings = (
        ("resampling", preprocessing.parameters.resample, "nearest"),
        ("store size", preprocessing.parameters.size, 128),
        ("input size", recipe.input_size, 128),
        ("network", recipe.network_description, PAPER_RECIPE.network_description),
        ("batch size", recipe.batch_size, PAPER_RECIPE.batch_size),
        ("learning rate", recipe.learning_rate, PAPER_RECIPE.learning_rate),
    )
    differences = [
        f"The {name} is {actual}; the paper's is {expected}."
        for name, actual, expected in settings
        if actual != expected
    ]
    unspecified = (
        f"The paper does not specify these: {recipe.epochs} epochs, momentum 0.9, batch normalization, rotation by any "
        "angle, standardized channels, and the choice of epoch."
    )
    return [*differences, *preprocessing.list_departures(channels), unspecified]
