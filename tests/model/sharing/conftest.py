from typing import NamedTuple

import pytest

from dermprep.model import evaluate, share, train
from dermprep.pipeline import build
from tests.helpers import write_file, write_pair, write_tiny_encoder
from tests.model.training.helpers import ONE_EPOCH, disable_html_report, enter_temporary_directory


class Clinic(NamedTuple):
    """The paths of a private store, a run with a pretrained encoder, its shared copy, and the encoder's file."""

    store: str
    run: str
    shared: str
    weights: str


@pytest.fixture(autouse=True)
def skip_html_report(monkeypatch):
    disable_html_report(monkeypatch)


@pytest.fixture(scope="session")
def clinic(client, tmp_path_factory):
    """Images ``smith0`` to ``smith5`` are trained on. Every name that must stay private contains "smith"."""
    with enter_temporary_directory(tmp_path_factory) as root, pytest.MonkeyPatch.context() as patch:
        disable_html_report(patch)
        rows = ["image,mask,split,smith_code"]
        for seed, split in enumerate(["train"] * 6 + ["validation"] * 2 + ["test"] * 2):
            write_pair(f"smith/smith{seed}.jpg", f"smith/smith{seed}_mask.png", seed)
            rows.append(f"smith{seed}.jpg,smith{seed}_mask.png,{split},{seed}")
        table = write_file("smith/smith.csv", "\n".join(rows))
        store = build("folder", table, "smith.zarr", size=32, columns="patient=smith_code", client=client).store
        weights = str(root.joinpath(write_tiny_encoder()["weights"]).rename(root / "smith.safetensors"))
        train(store, "smith-run", encoder="test_vit", weights=weights, channels="rgb", **ONE_EPOCH)
        evaluate("smith-run", store)
        share("smith-run", "shared", weights=weights, card=write_file("card.md", "Fails on *nails* {{ 1 }}."))
    return Clinic(str(root / "smith.zarr"), str(root / "smith-run"), str(root / "shared"), weights)
