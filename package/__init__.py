"""Cache the illumination channels of skin lesion images in Zarr, and train U-Nets from the cache.

`dermprep.pipeline` builds and reads stores. `dermprep.model` trains, predicts, evaluates and classifies.
"""

__version__ = "0.6.0"
