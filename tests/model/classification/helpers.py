import numpy as np

from dermprep.model.classification.cases import Cases
from dermprep.model.classification.inputs import Inputs
from dermprep.pipeline import build
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_file

TINTS = {"bcc": (1, 0.5, 1), "mel": (0.5, 1, 1), "nv": (1, 1, 1)}


def create_array_cases(targets, group_ids=None, is_multiclass=False, **arrays):
    """Return cases with no store. `arrays` are fields of `Inputs`, and by default each image is its own group."""
    image_count, target_count = targets.shape
    empty_array = np.empty((image_count, 0))
    return Cases(
        samples=[None] * image_count,
        inputs=Inputs(**{"features": empty_array, "embeddings": empty_array} | arrays),
        targets=targets,
        group_ids=np.arange(image_count) if group_ids is None else group_ids,
        target_names=tuple("abcdefg"[:target_count]),
        is_multiclass=is_multiclass,
    )


def build_tinted_store(client):
    """Build ``store.zarr`` from 48 images in ``data``, of 24 lesions whose tint gives their label. 12 are in test."""
    lines = ["image,label,lesion_id,split,age,sex"]
    for seed in range(48):
        lesion = seed // 2
        label = list(TINTS)[lesion % 3]
        write_file(f"data/images/{seed}.png", (generate_lesion(800 + seed, 48, 64)[0] * TINTS[label]).astype(np.uint8))
        split = "train" if lesion < 18 else "test"
        lines.append(f"{seed}.png,{label},L{lesion},{split},{lesion or ''},{'fm'[lesion % 2] if lesion != 1 else ''}")
    write_file("data/table.csv", "\n".join(lines))
    return build("folder", "data", "store.zarr", size=32, outputs="rgb", client=client).store
