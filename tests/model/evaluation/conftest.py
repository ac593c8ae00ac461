import pytest

from dermprep.model import train
from dermprep.pipeline import build
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_file
from tests.model.evaluation.helpers import TINY_RECIPE, build_clinic_store, generate_truth

INTERNAL_ROWS = [(0, "train", "ann"), (1, "train", "7"), (2, "val", "cy"), (3, "test", "ann"), (4, "test", "di")]
EXTERNAL_ROWS = [
    (1, "test", "renamed"),  # a training image
    (2, "test", ""),  # the validation image
    (10, "test", "ANN"),
    (11, "test", "7.0"),
    (12, "test", "eve"),  # the only one that is independent of the training set
    (13, "test", "renamed"),
]


@pytest.fixture(scope="session")
def clinics(client, tmp_path_factory):
    """A directory with the sources and stores ``internal`` and ``external``, and a ``run`` trained on the first."""
    directory = tmp_path_factory.mktemp("clinics")
    build_clinic_store(directory / "external", EXTERNAL_ROWS, client)
    train(build_clinic_store(directory / "internal", INTERNAL_ROWS, client), directory / "run", **TINY_RECIPE)
    return directory


@pytest.fixture(scope="session")
def patient_store(client, tmp_path_factory):
    """A store of the test images x0 to x7, from four patients, with its source in ``data`` beside it."""
    directory = tmp_path_factory.mktemp("patients")
    rows = ["image,mask,patient,split,Skin type"]
    for seed in range(8):
        write_file(directory / f"data/x{seed}.png", generate_lesion(seed, 48, 64)[0])
        write_file(directory / f"data/x{seed}_mask.png", generate_truth(seed))
        rows.append(f"x{seed}.png,x{seed}_mask.png,p{seed // 2},test,{['II', 'ii', 'V', ''][seed % 4]}")
    table_path = write_file(directory / "data/list.csv", "\n".join(rows))
    build("folder", table_path, directory / "store.zarr", size=32, client=client)
    return directory / "store.zarr"
