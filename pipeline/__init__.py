"""Preprocess images into a Zarr store, and read it. ``__init__.pyi`` lists the public API. No module imports torch."""

import lazy_loader

# Each name is imported on first use, so that commands such as `prep status` do not import numba or Dask.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
