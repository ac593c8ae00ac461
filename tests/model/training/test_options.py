import shutil
import tomllib
from pathlib import Path

import pytest

from dermprep.cli.train import train_model
from dermprep.model import train
from dermprep.model.training.options import TrainOptions
from dermprep.pipeline import DermprepError
from tests.helpers import write_file
from tests.model.training.helpers import ONE_EPOCH, read_weights, train_interrupted, train_tiny


def test_config_file_accepts_every_command_line_option():
    assert {option.name for option in train_model.params} - {"config"} == set(TrainOptions.__struct_fields__)


@pytest.mark.parametrize("options", [{"seed": 3, "channels": "gray,rgb", "learning_rate": 0.01}, {"folds": 2}])
def test_written_config_reproduces_run(small_store, run_cli, options):
    train_tiny(small_store, "first", epochs=2, **options)
    run_cli("train", "--config", "first/config.toml", "--out", "second", "--device", "cpu")
    assert read_weights("second") == read_weights("first")


def test_written_config_reproduces_fine_tuning(small_store, trained_run):
    train(small_store, "first", init=trained_run, **ONE_EPOCH)
    train(config="first/config.toml", out="second", device="cpu")
    assert read_weights("second") == read_weights("first")


def write_windows_config(store, *extra_lines):
    """Write ``config.toml`` with a byte order mark and CRLF line endings."""
    lines = [f"store = '{store}'", "out = 'run'", "recipe = 'scratch'", "width = 2", "device = 'cpu'", *extra_lines]
    return write_file("config.toml", "\ufeff" + "\r\n".join(lines))


def test_command_line_overrides_config_file(small_store, run_cli):
    path = write_windows_config(small_store, "epochs = 9", "batch_size = 4", "learning-rate = 1")
    run_cli("train", "--config", path, "--epochs", 1, "--learning-rate", 0.01)
    recorded = tomllib.loads(Path("run/config.toml").read_text())
    assert (recorded["epochs"], recorded["batch-size"], recorded["learning-rate"]) == (1, 4, 0.01)


def test_omitted_flag_does_not_override_config_file(small_store, run_cli):
    train_tiny(small_store)
    run_cli("train", "--config", write_windows_config(small_store, "epochs = 2", "overwrite = true"))
    assert tomllib.loads(Path("run/config.toml").read_text())["epochs"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [("epoch = 3", "Unknown option 'epoch'"), ("epochs = 'x'", "Expected `int.*epochs"), ("epochs =", "line 1")],
)
def test_invalid_config_file_is_reported(text, message):
    with pytest.raises(DermprepError, match=message):
        train(config=write_file("config.toml", text + "\n"))


def test_default_run_directory_is_numbered_if_it_exists(small_store):
    assert [train_tiny(small_store, None).folder.name for _ in range(2)] == ["store-scratch", "store-scratch-2"]


def resume_training(store, **options):
    """Return the name of the run directory that `resume=True` selects."""
    return train(store, resume=True, device="cpu", **options).folder.name


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "store-scratch"), ({"out": "runs/study"}, "study"), ({"folds": 2, "after_epochs": 2}, "store-scratch")],
    ids=["default name", "custom name", "second fold"],
)
def test_resume_prefers_interrupted_run_to_newer_finished_run(small_store, options, expected):
    train_interrupted(small_store, **options)
    train_tiny(small_store, None)
    assert resume_training(small_store) == expected


def test_resume_prefers_run_with_requested_options(small_store):
    train_interrupted(small_store, seed=1)
    train_interrupted(small_store, seed=2)
    assert resume_training(small_store, seed=1) == "store-scratch"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": 2}, "`seed=` was 1"), ({"out": "runs/store-scratch", "epochs": 9}, "`epochs=` was 1")],
)
def test_resume_refuses_changed_options(small_store, options, message):
    train_interrupted(small_store, seed=1)
    with pytest.raises(DermprepError, match=message):
        resume_training(small_store, **options)


def test_resume_ignores_run_of_store_with_longer_name(small_store):
    train_interrupted(small_store)
    train_interrupted(shutil.copytree(small_store, "store-large.zarr"))
    assert resume_training(small_store) == "store-scratch"


def test_repeated_resume_returns_finished_run(small_store):
    assert [train_tiny(small_store, None, resume=True).folder.name for _ in range(2)] == ["store-scratch"] * 2
