"""Pillow and NumPy with one process per core: ``JOB SOURCE OUTPUT_DIRECTORY``.

The ``build`` job computes the reference channels. The others are lower bounds: only the decoding and encoding that the
dermprep command of that name cannot avoid.
"""

import os
import sys
from functools import partial
from multiprocessing import Pool
from pathlib import Path

from PIL import Image


def decode_image(path, min_size=None):
    image = Image.open(path)
    if min_size:
        image.draft("RGB", (min_size, min_size))
    image.load()
    return image


def decode_pair(path, output_directory, min_size=256):
    return decode_image(path, min_size), decode_image(path.parents[1] / "masks" / f"{path.stem}.png")


def transcode_to_png(path, output_directory):
    decode_image(path).save(output_directory / f"{path.stem}.png", compress_level=1)


def write_blank_mask(path, output_directory):
    decode_image(path, 256)
    Image.new("L", Image.open(path).size).save(output_directory / f"{path.stem}.png", compress_level=1)


def write_reference_channels(path, output_directory):
    import numpy as np

    from reference.channels import stack_paper_channels

    pair = decode_pair(path, output_directory)
    rgb, mask = (np.asarray(image.resize((128, 128), Image.Resampling.BOX)) for image in pair)
    np.savez(output_directory / path.stem, channels=stack_paper_channels(rgb).astype(np.float16), mask=mask > 127)


def run_job(path, job_name, output_directory):
    """Run a job on one image. Its result is discarded, so that no pixels are pickled back to the parent."""
    JOBS[job_name](path, output_directory)


JOBS = {
    "build": write_reference_channels,
    "decode": decode_pair,
    "features": partial(decode_pair, min_size=512),
    "correct": transcode_to_png,
    "predict": write_blank_mask,
}

if __name__ == "__main__":
    job_name, source, output_directory = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    output_directory.mkdir(exist_ok=True)
    job = partial(run_job, job_name=job_name, output_directory=output_directory)
    with Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(job, sorted((source / "images").iterdir()), chunksize=4)
