"""Training, prediction, evaluation and classification. The public names are listed in ``__init__.pyi``."""

import lazy_loader

# Each name is imported on first use, so that commands that need no numba, Dask or torch do not import them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
