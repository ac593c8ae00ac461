import json
import subprocess
import sys
from pathlib import Path

import pytest

from dermprep import __version__

SLOW_IMPORT_NAMES = {"dask", "numba", "numpy", "scipy", "torch", "tqdm", "zarr"}


def list_imported_modules(*arguments):
    """Run a command in a new process, and return the names of the modules that it imported."""
    command = [sys.executable, "-P", "-X", "importtime", "-m", "dermprep.cli.main", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in names
    return names


@pytest.mark.parametrize("command", ["", "prep build", "train", "classify"])
def test_help_has_no_slow_imports(command):
    assert not list_imported_modules(*command.split(), "--help") & SLOW_IMPORT_NAMES


def test_status_of_current_store_has_no_slow_imports(lesion_store):
    assert not list_imported_modules("prep", "status", "--store", lesion_store) & SLOW_IMPORT_NAMES


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version").stdout.split()[-1] == __version__


def test_evaluate_prints_metric_table(run_cli, unpack_store_and_runs):
    assert "Thresholded Jaccard" in run_cli("evaluate", "run", "--store", "store.zarr").stdout


def test_evaluate_prints_scores_as_json(run_cli, trained_run, lesion_store):
    scores = json.loads(run_cli("evaluate", trained_run, "--store", lesion_store, "--json", "--out", "out.csv").stdout)
    assert scores["images"] == 16
    assert 0 <= scores["thresholded_jaccard"] <= scores["jaccard"] <= scores["dice"] <= 1


def test_demo_prints_scores_and_writes_reports(run_cli):
    assert "Jaccard" in run_cli("demo", "--images", 12, "--epochs", 1).stdout
    assert Path("demo/run/report.html").exists()
    assert Path("demo/preview.png").exists()
