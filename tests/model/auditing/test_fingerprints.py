import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from dermprep.model.auditing import fingerprints
from dermprep.model.auditing.fingerprints import load_fingerprints
from dermprep.model.data.samples import Sample
from dermprep.model.embeddings.outputs import Embedder
from dermprep.model.networks.encoder_spec import EncoderSpec
from dermprep.pipeline import DermprepError, Progress, open_store
from dermprep.pipeline.building.cluster import Cluster
from dermprep.pipeline.building.plan import ComputeOptions
from tests.helpers import corrupt_file, read_tree, write_pair, write_tiny_encoder
from tests.pipeline.store.helpers import use_temporary_directory

ROW_COUNT = 20


class InterruptingProgress(Progress):
    def advance(self, count=1):
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    with use_temporary_directory(tmp_path_factory):
        return [Embedder(EncoderSpec.from_name(*write_tiny_encoder(seed=seed).values()), "cpu") for seed in range(2)]


@pytest.fixture(autouse=True)
def fingerprint_spy(store_copy, monkeypatch):
    """Replaces the encoder's forward pass by the mean color, and counts the calls."""
    spy = Mock(side_effect=lambda _, rgb: rgb.mean(axis=(0, 1)))
    monkeypatch.setattr(fingerprints, "compute_fingerprint", spy)
    return spy


@pytest.fixture
def create_reader(embedders, client):
    def create_reader(embedder=embedders[0], **options):
        store = open_store("store.zarr")
        samples = [Sample(store, index) for index in store.select()]
        return load_fingerprints(samples, embedder, ComputeOptions(client=client, **options))

    return create_reader


def assert_matches_store(read_fingerprints):
    indices = np.roll(np.arange(ROW_COUNT), 7)
    expected = open_store("store.zarr").read_rows("rgb", indices.tolist()).mean(axis=(2, 3))
    np.testing.assert_allclose(read_fingerprints(indices), expected, rtol=1e-6)


def list_cache_files():
    """Return the cache's files, the largest first."""
    return sorted(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.msgpack"), key=lambda path: -path.stat().st_size)


def test_reader_returns_each_sample_in_the_requested_order(create_reader):
    assert_matches_store(create_reader())


def test_store_is_not_changed(create_reader):
    expected_files = read_tree("store.zarr")
    create_reader()
    assert read_tree("store.zarr") == expected_files


def test_cached_fingerprints_start_no_cluster(create_reader, monkeypatch):
    create_reader()
    monkeypatch.setattr(fingerprints, "open_cluster", None)
    assert_matches_store(create_reader())


def test_only_a_changed_image_is_recomputed(create_reader, build_store, fingerprint_spy):
    create_reader()
    write_pair("data/images/lesion_0002.jpg", None, 50)
    build_store()
    assert_matches_store(create_reader())
    assert fingerprint_spy.call_count == ROW_COUNT + 1


def test_identical_images_are_computed_once(create_reader, build_store, fingerprint_spy):
    shutil.copy("data/images/lesion_0002.jpg", "data/images/lesion_0019.jpg")
    build_store()
    create_reader()
    assert fingerprint_spy.call_count == len({row.get_digest("rgb") for row in open_store("store.zarr").rows}) == 19


def test_other_weights_do_not_use_the_cache(create_reader, embedders, fingerprint_spy):
    for embedder in embedders:
        create_reader(embedder)
    assert fingerprint_spy.call_count == 2 * ROW_COUNT


def test_corrupt_cache_file_is_recomputed(create_reader, fingerprint_spy):
    create_reader()
    corrupt_file(list_cache_files()[0])
    assert_matches_store(create_reader())
    assert fingerprint_spy.call_count == ROW_COUNT + 16


def test_cache_file_that_is_corrupted_after_loading_raises(create_reader):
    read_fingerprints = create_reader()
    corrupt_file(list_cache_files()[0])
    with pytest.raises(DermprepError, match="damaged or deleted during the audit"):
        read_fingerprints(np.arange(ROW_COUNT))


def test_interrupted_audit_keeps_its_finished_tasks(create_reader):
    with pytest.raises(KeyboardInterrupt):
        create_reader(progress=InterruptingProgress())
    progress = Mock(Progress)
    assert_matches_store(create_reader(progress=progress))
    assert progress.start.call_args.args[1] in (4, 16)


def test_corrupt_pixels_raise(create_reader):
    Path("store.zarr/rgb/c.1.0.0.0").unlink()
    with pytest.raises(DermprepError, match="lesion_0016 cannot be embedded: its pixels are damaged"):
        create_reader()


def test_task_whose_workers_died_is_retried(create_reader, monkeypatch):
    run_tasks = Cluster.run_tasks

    def crash_unless_isolated(cluster, function, tasks, task_count, isolate):
        return run_tasks(cluster, function, tasks, task_count, isolate) if isolate else [(task, None) for task in tasks]

    monkeypatch.setattr(Cluster, "run_tasks", crash_unless_isolated)
    assert_matches_store(create_reader())


def test_task_that_always_crashes_names_its_images(create_reader, monkeypatch):
    monkeypatch.setattr(Cluster, "run_tasks", lambda _, function, tasks, *__: [(tasks[-1], None)])
    with pytest.raises(DermprepError, match=r"lesion_0016.*cannot be embedded: it crashed its worker"):
        create_reader()
