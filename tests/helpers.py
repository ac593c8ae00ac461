"""Functions that tests of several packages share."""

import csv
import io
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from dermprep.pipeline import open_store
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.predicted_masks import write_mask_png
from dermprep.pipeline.provenance.outputs import OutputDirectory

CLI_COMMAND = [sys.executable, "-P", "-m", "dermprep.cli.main"]


def start_cli(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit a background job's SIG_IGN
    return subprocess.Popen([*CLI_COMMAND, *map(str, arguments)], **{**pipes, **options})


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition not met within timeout={timeout} s"
        time.sleep(0.02)
    return value


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def encode_image(image, format="PNG", **options):
    buffer, image = io.BytesIO(), image if isinstance(image, Image.Image) else Image.fromarray(image)
    if format == "HEIF":  # registering its encoder would replace the product's decoder too
        import pillow_heif

        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, format, **options)
    return buffer.getvalue()


def encode_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colors)
    return encode_image(image)


def undo_orientation(pixels, orientation):
    """Return the image and EXIF data that display as `pixels` with this EXIF `orientation`."""
    inverse_transpose = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]
    exif = Image.Exif()
    exif[274] = orientation
    return Image.fromarray(pixels).transpose(inverse_transpose), exif


def encode_with_orientation(pixels, orientation, format="PNG"):
    image, exif = undo_orientation(pixels, orientation)
    return encode_image(image, format, exif=exif.tobytes())


def write_prediction(output_directory, name, mask, image, segmenter="run"):
    """Write a mask as `predict` would have for the file `image`."""
    directory = OutputDirectory(output_directory, "predict", segmenter)
    record = directory.create_record(f"{name}_segmentation.png", name, compute_digest(Path(image).read_bytes()))
    write_mask_png(directory, record, RunLengthMask.from_array(mask))
    return Path(output_directory, record.name)


def read_tree(directory):
    """Return the content of every file below `directory`, hidden or not, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def strip_metadata(path, target=None, mode="L"):
    """Save the image at `path` again as an editor does, without its text chunks."""
    image = Image.fromarray(np.asarray(Image.open(path))).convert(mode)
    image.save(write_file(target or path, b""))


def write_file(path, content):
    """Write bytes, text or pixels, creating the parent directories."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_pair(image, mask, seed):
    rgb, truth = generate_lesion(seed, 48, 64)
    write_file(image, rgb)
    if mask:
        write_file(mask, truth.astype(np.uint8) * 255)


def write_two_class_source(directory, seeds, labels=("nevus", "Melanoma")):
    """Write lesions and their image list. Odd seeds are blue on one side."""
    rows = ["image,mask,label"]
    for seed in seeds:
        rgb, mask = generate_lesion(seed, 96, 128)
        if seed % 2:
            rgb[mask & (np.arange(128) < np.nonzero(mask)[1].mean())] = (50, 60, 110)
        write_file(f"{directory}/{seed}.jpg", rgb)
        write_file(f"{directory}/{seed}.png", mask)
        rows.append(f"{seed}.jpg,{seed}.png,{labels[seed % len(labels)]}")
    return write_file(f"{directory}/list.csv", "\n".join(rows))


def corrupt_file(path):
    """Zero a disk block in the middle of a file."""
    with open(path, "r+b") as file:
        file.seek(Path(path).stat().st_size // 2)
        file.write(bytes(4096))


def write_zip(directory, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(Path(directory).rglob("*")):
            archive.write(file, file.relative_to(Path(directory).parent))
    return path


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_store_values(path):
    """Read every value of every ready row through the verifying reader."""
    store = open_store(path)
    return {
        row.id: {name: np.asarray(store.read(name, i)).tobytes() for name in row.output_digests}
        for i, row in enumerate(store.rows)
        if store.ready[i]
    }


def read_store_files(path):
    """Return the bytes of a store's Zarr files. The manifest is excluded, because it records the source's path."""
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in files if file.stem not in ("ledger", "build")}


def read_native_mask(path, image):
    return RunLengthMask.from_text(open_store(path).read("native_mask", image)).to_array() > 0


def read_splits(path):
    store = open_store(path)
    return {row.id: row.split for row, ready in zip(store.rows, store.ready, strict=True) if ready}


def write_tiny_encoder(name="test_vit", seed=0):
    """Return the options for a tiny encoder with random weights."""
    import safetensors.torch
    import timm
    import torch

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        safetensors.torch.save_file(timm.create_model(name).state_dict(), f"{name}-{seed}.safetensors")
    return {"encoder": name, "weights": f"{name}-{seed}.safetensors"}
