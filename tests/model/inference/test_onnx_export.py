import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dermprep.model import evaluate, export, load, predict, train
from dermprep.pipeline import DermprepError
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import read_csv, write_file, write_tiny_encoder

IMAGES = [generate_lesion(seed, 70, 100)[0] for seed in range(400, 406)]
CLI_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from dermprep.cli.main import dermprep; dermprep()"
# It logs the telemetry setting at the first import of ONNX Runtime, and imports the library only if that is disabled.
ONNXRUNTIME_SHIM = """
import os, pathlib, sys
pathlib.Path("telemetry.log").write_text(os.environ.get("ORT_DISABLE_TELEMETRY", ""))
if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
    sys.exit("onnxruntime was imported with telemetry enabled")
sys.path.remove("")
del sys.modules["onnxruntime"]
import onnxruntime
"""


@pytest.fixture(scope="module")
def onnx_path(trained_run, tmp_path_factory):
    """The export of `trained_run` by a new process. ``state`` and ``telemetry.log`` are beside it."""
    directory = tmp_path_factory.mktemp("export")
    write_file(directory / "onnxruntime.py", ONNXRUNTIME_SHIM)
    environment = os.environ | {"XDG_STATE_HOME": str(directory / "state")}
    del environment["ORT_DISABLE_TELEMETRY"]
    program = "import sys, dermprep.model; dermprep.model.export(sys.argv[1], 'run.onnx')"
    subprocess.run([sys.executable, "-c", program, trained_run], cwd=directory, env=environment, check=True)
    return directory / "run.onnx"


def assert_same_probabilities(run_path, onnx_path):
    expected, actual = (load(path).predict(IMAGES[0]).probabilities for path in (run_path, onnx_path))
    assert np.ptp(expected) > 0.01  # a constant map would match trivially
    assert np.abs(actual - expected).max() < 1e-3


def test_export_disables_telemetry_before_first_import(onnx_path):
    assert onnx_path.with_name("telemetry.log").read_text() == "1"


def test_exported_unet_matches_torch(trained_run, onnx_path):
    assert_same_probabilities(trained_run, onnx_path)


@pytest.mark.parametrize("encoder", ["test_vit", "test_convnext"])
def test_exported_timm_encoder_matches_torch(lesion_store, encoder):
    options = {"channels": "rgb", "input_size": 64, "epochs": 1, "device": "cpu", **write_tiny_encoder(encoder)}
    train(lesion_store, "run", **options)
    assert_same_probabilities("run", export("run", "run.onnx"))


def test_onnx_file_contains_no_local_path(trained_run, onnx_path):
    content = onnx_path.read_bytes()
    assert str(trained_run.parent.parent).encode() not in content
    assert b".py" not in content


def test_masks_from_onnx_file_are_scored_with_training_set_of_its_run(onnx_path, lesion_store, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(onnx_path.with_name("state")))
    predict(onnx_path, lesion_store.parent / "data/images", "masks", outline="loose")
    assert "training images or their duplicates" in evaluate("masks", lesion_store, "train").summary["notes"][0]


@pytest.mark.parametrize("fixture_name", ["trained_run", "onnx_path"])
def test_threads_that_share_a_segmenter_match_predict(fixture_name, request):
    path = request.getfixturevalue(fixture_name)
    for index, rgb in enumerate(IMAGES):
        write_file(f"images/{index}.png", rgb)
    predict(path, "images", "out", outline="loose")
    with ThreadPoolExecutor(3) as pool:
        predictions = list(pool.map(load(path, outline="loose").predict, IMAGES))
    for row, prediction in zip(read_csv("out/predictions.csv"), predictions, strict=True):
        assert np.array_equal(prediction.mask, np.asarray(Image.open(f"out/{row['id']}_segmentation.png")) > 0)
        assert prediction.confidence == pytest.approx(float(row["confidence"]), abs=1e-3)


def test_onnx_file_predicts_and_masks_are_scored_without_torch(onnx_path, lesion_store):
    image_path = lesion_store.parent / "data/images/lesion_0000.jpg"
    command = [sys.executable, "-c", CLI_WITHOUT_TORCH]
    subprocess.run([*command, "predict", onnx_path, image_path, "--out", "out"], check=True)
    assert np.asarray(Image.open("out/lesion_0000_segmentation.png")).any()
    subprocess.run([*command, "evaluate", "out", "--store", lesion_store, "--split", "all"], check=True)


def test_export_without_torch_names_missing_package():
    command = [sys.executable, "-c", CLI_WITHOUT_TORCH, "export", "run", "--out", "a.onnx"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("Error: This needs torch, which a light install lacks.")


def test_export_rejects_other_suffix(trained_run):
    with pytest.raises(DermprepError, match=r"`out='run\.zip'` must end in \.onnx"):
        export(trained_run, "run.zip")


def test_load_rejects_onnx_file_with_flipped_bit(onnx_path):
    content = bytearray(onnx_path.read_bytes())
    content[len(content) // 2] ^= 1
    with pytest.raises(DermprepError, match="is damaged"):
        load(write_file("run.onnx", content))


def test_load_rejects_truncated_onnx_file(onnx_path):
    with pytest.raises(DermprepError, match="a complete file"):
        load(write_file("run.onnx", onnx_path.read_bytes()[:999]))


def test_load_rejects_missing_onnx_file():
    with pytest.raises(DermprepError, match="does not exist"):
        load("run.onnx")
