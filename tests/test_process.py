"""Importing dermprep and calling its functions leave process-wide state unchanged."""

import subprocess
import sys

SCRIPT = """
import ctypes, gc, logging, os, random, signal, sys, warnings
# Imported first, so that the side effects of other libraries are not counted.
import distributed, matplotlib.figure, numba, numpy, sklearn.metrics, sklearn.svm, scipy.special, timm, torch, zarr
import torch._dynamo
from PIL import Image
from torch.utils.data._utils.collate import default_collate_fn_map

Image.init()
torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())


def is_large_allocation_mapped():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc.malloc(1 << 30) % 4096 == 16 if sys.platform == "linux" else None


def get_process_state():
    return {
        "Pillow": (Image.MAX_IMAGE_PIXELS, sorted(Image.OPEN), sorted(Image.EXTENSION)),
        "warnings": list(warnings.filters),
        "collate": list(default_collate_fn_map),
        "allocator": is_large_allocation_mapped(),
        "path": list(sys.path),
        "environment": dict(os.environ),
        "torch": (torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.get_rng_state().tolist()),
        "numpy": (numpy.geterr(), numpy.random.get_state()[1].tolist()),
        "gc": (gc.get_threshold(), gc.isenabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "loggers": [(logger.level, list(logger.handlers)) for logger in map(logging.getLogger, LOGGER_NAMES)],
        "dask": repr(distributed.client.dask.config.config),
    }


LOGGER_NAMES = ["", "timm", "dermprep", "distributed"]
if __name__ == "__main__":
    before = get_process_state()
    from dermprep import model, pipeline

    pipeline.build("folder", "data", "s.zarr", size=32, workers=1, channels=["custom_channels:red"])
    model.train("s.zarr", "run", recipe="scratch", width=2, epochs=1, device="cpu")
    model.evaluate("run", "s.zarr")
    model.predict("run", "data/images", "masks")
    torch.utils.data.default_collate(model.StoreDataset("s.zarr").__getitems__([0, 1]))
    after = get_process_state()
    print([name for name in before if before[name] != after[name]])
    for name in before:
        if before[name] != after[name]:
            print(name, [x for x in after[name] if x not in before[name]], file=sys.stderr)
"""


def test_api_leaves_process_state_unchanged(source_directory, tmp_path):
    (tmp_path / "custom_channels.py").write_text("def red(rgb):\n    return rgb[..., 0]\n")
    process = subprocess.run([sys.executable, "-P", "-c", SCRIPT], capture_output=True, text=True)
    assert process.stdout == "[]\n", process.stderr
