import numpy as np

from dermprep.model import evaluate
from dermprep.pipeline import build
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_file, write_pair, write_prediction

TINY_RECIPE = {"recipe": "scratch", "width": 2, "epochs": 1, "device": "cpu"}


def generate_truth(seed):
    return generate_lesion(seed, 48, 64)[1]


def build_clinic_store(directory, rows, client):
    """Build a store of the images ``smith<seed>`` in `directory`. `rows` are (seed, split, patient id)."""
    csv_rows = ["image,mask,split,patient_id"]
    for seed, split, patient_id in rows:
        write_pair(f"{directory}/smith{seed}.jpg", f"{directory}/smith{seed}_mask.png", seed)
        csv_rows.append(f"smith{seed}.jpg,smith{seed}_mask.png,{split},{patient_id}")
    table_path = write_file(f"{directory}/list.csv", "\n".join(csv_rows))
    return build("folder", table_path, f"{directory}.zarr", size=32, client=client).store


def write_masks(pattern="masks/x{}.png", transform=np.copy):
    """Write the transformed ground truth of `patient_store`, and return the top directory of `pattern`."""
    for seed in range(8):
        write_file(pattern.format(seed), transform(generate_truth(seed)))
    return pattern.partition("/")[0]


def write_masks_of_two_models(clinics):
    """Write ``masks`` for the two test images of the internal store, from the models ``first`` and ``second``."""
    for seed, model_id in ((3, "first"), (4, "second")):
        mask = np.roll(generate_truth(seed), 1)
        write_prediction("masks", f"smith{seed}", mask, clinics / f"internal/smith{seed}.jpg", model_id)


def list_scored_ids(model, store, split="test", **options):
    return [row["id"] for row in evaluate(model, store, split, out="scores.csv", **options).table]
