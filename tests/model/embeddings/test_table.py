"""`embed`, with tiny encoders whose weights are random."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

from dermprep.model import embed
from dermprep.pipeline import DermprepError, build, open_store, store_status
from dermprep.pipeline.images.synthetic import generate_lesion, write_lesions
from tests.helpers import corrupt_file, read_csv, write_file, write_tiny_encoder
from tests.pipeline.store.helpers import use_temporary_directory


@pytest.fixture(scope="module")
def first_embedding(client, tmp_path_factory):
    """Returns a directory with a store of two blocks and its export ``all.npz``, and their embeddings."""
    with use_temporary_directory(tmp_path_factory) as directory:
        source = write_lesions(directory / "data", 17, height=48, width=64)
        build("folder", source, "store.zarr", size=32, outputs="rgb", client=client)
        return directory, embed("store.zarr", "all.npz", client=client, **write_tiny_encoder())


@pytest.fixture
def embeddings(first_embedding, tmp_path):
    """Copies the files of `first_embedding` to the working directory."""
    directory, embeddings = first_embedding
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    return embeddings


@pytest.fixture
def embed_store(client):
    def embed_store(seed=0):
        return embed("store.zarr", source="data", client=client, **write_tiny_encoder(seed=seed))

    return embed_store


def test_npz_has_the_ids_and_embeddings(embeddings):
    arrays = np.load("all.npz")
    assert arrays["id"].tolist() == open_store("store.zarr").ids
    assert np.array_equal(arrays["lesion"], embeddings.lesion)


def test_zarr_reads_the_embeddings(embeddings):
    assert np.array_equal(zarr.open("store.zarr")[embeddings.arrays[0]][:], embeddings.image)


def test_stored_embeddings_are_not_recomputed(embeddings, embed_store, computed_outputs):
    assert np.array_equal(embed_store().image, embeddings.image)
    assert not computed_outputs


def test_embeddings_leave_the_build_current(embeddings, build_store, computed_outputs):
    assert (build_store().built, computed_outputs) == (0, set())


def test_changed_mask_recomputes_only_its_lesion_embedding(embeddings, embed_store, build_store, computed_outputs):
    write_file("data/masks/lesion_0003.png", np.roll(generate_lesion(3, 48, 64)[1], 2, axis=0))
    build_store()
    assert np.flatnonzero((embed_store().lesion != embeddings.lesion).any(axis=1)).tolist() == [3]
    assert embeddings.arrays[0] not in computed_outputs


def test_corrupt_embeddings_are_recomputed_after_verify(embeddings, embed_store):
    corrupt_file(next(Path("store.zarr", embeddings.arrays[0]).glob("c.0*")))
    assert store_status("store.zarr", verify=True)["damaged"] > 0
    assert np.array_equal(embed_store().image, embeddings.image)


def test_other_weights_recompute_the_embeddings(embeddings, embed_store):
    assert not np.allclose(embed_store(seed=1).image, embeddings.image)


@pytest.fixture(scope="module", params=["test_resnet", "test_efficientnet", "test_mambaout"])
def unmasked_embedding(request, client, tmp_path_factory):
    """Returns the CSV export and the embeddings of two images with no masks, for another encoder architecture."""
    with use_temporary_directory(tmp_path_factory):
        for seed in range(2):
            write_file(f"data/={seed}.png", generate_lesion(seed, 48, 64)[0])
        build("folder", "data", "store.zarr", size=32, outputs="rgb", client=client)
        embeddings = embed("store.zarr", "all.csv", client=client, **write_tiny_encoder(request.param))
        return read_csv("all.csv"), embeddings


def test_store_without_masks_has_no_lesion_embeddings(unmasked_embedding):
    _, embeddings = unmasked_embedding
    assert embeddings.lesion is None


def test_architecture_gives_finite_distinct_embeddings(unmasked_embedding):
    _, embeddings = unmasked_embedding
    assert np.isfinite(embeddings.image).all()
    assert (embeddings.image[0] != embeddings.image[1]).any()


def test_csv_escapes_ids_that_look_like_formulas(unmasked_embedding):
    rows, _ = unmasked_embedding
    assert [row["id"] for row in rows] == ["'=0", "'=1"]


def test_weights_of_another_encoder_are_rejected(embeddings):
    with pytest.raises(DermprepError, match="does not hold the weights of test_resnet"):
        embed("store.zarr", encoder="test_resnet", weights=write_tiny_encoder()["weights"])


def test_pickled_weights_are_rejected(embeddings):
    with pytest.raises(DermprepError, match="Other formats can run code"):
        embed("store.zarr", weights=write_file("model.pt", "x"))
