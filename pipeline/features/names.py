"""The names and the order of the features. This module imports no numerical library."""

FEATURES_VERSION = 1  # increment it whenever a value or the order changes

FEATURE_IMAGE_SIZE = 512  # pixels; the larger dimension of the image on which features are measured

MASK_SOURCES = ("dataset", "predicted")  # indexed by the value of the `mask_source` feature
INTUITIVE_NAMES = (
    "colour_asymmetry",
    "structural_asymmetry",
    "major_axis_asymmetry",
    "major_axis_asymmetry_ratio",
    "minor_axis_asymmetry",
    "minor_axis_asymmetry_ratio",
    "fine_border_irregularity",
    "coarse_border_irregularity",
)
# The ninth intuitive feature depends on labels, so a store has the harmonics from which it is computed.
BORDER_DISTANCE = "melanoma_border_distance"
HARMONIC_ORDERS = range(-10, 11)
HARMONIC_NAMES = tuple(f"harmonic_{order}" for order in HARMONIC_ORDERS)

OPPONENT_CHANNELS = ("darkness", "redness", "yellowness")
COLOR_CHANNELS = ("red", "green", "blue", "saturation", *OPPONENT_CHANNELS)
TEXTURE_SCALES = (2, 4, 8, 16)  # downscaling factors
LOW_LEVEL_NAMES = (
    *(f"{color}_{statistic}" for statistic in ("mean", "deviation", "low", "high", "skew") for color in COLOR_CHANNELS),
    *(f"{color}_{contrast}" for contrast in ("over_skin", "core_over_rim") for color in OPPONENT_CHANNELS),
    "colour_entropy",
    "chroma_entropy",
    *(f"{color}_texture_{scale}" for scale in TEXTURE_SCALES for color in OPPONENT_CHANNELS),
)
CORRECTED_NAMES = tuple(f"corrected_{name}" for name in LOW_LEVEL_NAMES)  # measured after illumination correction

# The columns of a store's `features` array.
STORED = ("mask_source", *INTUITIVE_NAMES, *HARMONIC_NAMES, *LOW_LEVEL_NAMES, *CORRECTED_NAMES)
