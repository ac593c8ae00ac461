import pytest

from dermprep.model import classify
from dermprep.pipeline import build
from tests.helpers import write_two_class_source


@pytest.fixture(scope="session")
def labeled_store(client, tmp_path_factory):
    """A store of 12 nevi and 12 melanomas with the ids 0 to 23, with its source in ``data`` beside it."""
    directory = tmp_path_factory.mktemp("labeled")
    source = write_two_class_source(directory / "data", range(24))
    build("folder", source, directory / "store.zarr", size=32, client=client)
    return directory / "store.zarr"


@pytest.fixture(scope="session")
def classification(labeled_store, client):
    """The result of fitting a classifier on the drawn masks of `labeled_store`."""
    return classify(labeled_store, labeled_store.with_name("classifier"), repeats=1, folds=2, client=client)
