"""Fixtures that tests of several packages share."""

import os
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from dermprep.cli.main import dermprep
from dermprep.pipeline import build
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.outputs.source_image import SourceImage
from dermprep.pipeline.progress import logger

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1", ORT_DISABLE_TELEMETRY="1")
settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))  # the user's record of predictions
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))  # the audit's fingerprints


@pytest.fixture(scope="session")
def client():
    """A Dask cluster inside the test process, which starts quickly and whose worker sees monkeypatches."""
    from distributed import Client

    addresses = {
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with Client(processes=False, n_workers=1, threads_per_worker=1, set_as_default=False, **addresses) as client:
        yield client


@pytest.fixture
def build_store(client):
    """Return `build` with the in-process cluster and size 32."""

    def build_store(source="data", store="store.zarr", dataset="folder", **options):
        return build(dataset, source, store, **{"size": 32, "client": client, **options})

    return build_store


@pytest.fixture
def computed_outputs(monkeypatch):
    """The names of the outputs that `build_store` has computed."""
    names = set()
    compute_output = SourceImage.compute_output

    def record_output(image, name):
        if name not in image.values:
            names.add(name)
        return compute_output(image, name)

    monkeypatch.setattr(SourceImage, "compute_output", record_output)
    return names


@pytest.fixture
def run_cli():
    """Return a function that runs a command in this process and asserts its exit status."""

    def run_cli(*arguments, status=0):
        result = CliRunner().invoke(dermprep, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    handler = signal.getsignal(signal.SIGTERM)
    yield run_cli
    signal.signal(signal.SIGTERM, handler)
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def source_directory(tmp_path):
    """Twenty lesions, which fill one block and part of another."""
    return write_lesions(tmp_path / "data", 20, height=48, width=64)


@pytest.fixture(scope="session")
def lesion_store(client, tmp_path_factory):
    """A store of 80 lesions, with its source in ``data`` beside it. Tests must not change either."""
    directory = tmp_path_factory.mktemp("lesions")
    build(
        "folder",
        write_lesions(directory / "data", 80, height=60, width=80),
        directory / "a.zarr",
        size=32,
        client=client,
    )
    return directory / "a.zarr"


@pytest.fixture(scope="session")
def trained_run(lesion_store, tmp_path_factory):
    from dermprep.model import train

    options = {"recipe": "scratch", "width": 4, "epochs": 15, "batch_size": 8, "learning_rate": 0.02, "device": "cpu"}
    return train(lesion_store, tmp_path_factory.mktemp("runs") / "run", **options).folder


@pytest.fixture(scope="session")
def shared_run(trained_run, tmp_path_factory):
    """`trained_run` after `share`. It has no pretrained encoder, so it needs no model hub."""
    from dermprep.model import share

    return share(trained_run, tmp_path_factory.mktemp("shared") / "pretrained")


@pytest.fixture
def packaged_run(shared_run, monkeypatch):
    """Make `shared_run` the packaged model, and return its directory."""
    monkeypatch.setattr("dermprep.model.runs.layout.PACKAGED_RUN_DIRECTORY", shared_run)
    return shared_run


@pytest.fixture(scope="session")
def real_data_directory():
    """Return a function that gives a real dataset's directory, or skips the test. See docs/development.md."""

    def get_directory(name):
        directory = Path(os.environ.get("DERMPREP_TEST_DATA", "absent"), name)
        if not directory.exists():
            pytest.skip(f"{name} is not in $DERMPREP_TEST_DATA")
        return directory

    return get_directory
