"""A command replaces only its own unedited outputs, and writes no output into a store."""

from pathlib import Path

import pytest

from tests.helpers import find_free_port, read_tree, write_file

pytestmark = pytest.mark.usefixtures("unpack_store_and_runs")

OUTPUT_FILES_BY_COMMAND = {
    "prep preview --store store.zarr --count 1": "out.png",
    "prep features --store store.zarr": "out.csv",
    "prep explain 0 --store store.zarr --source source/list.csv": "out.png",
    "evaluate run --store store.zarr": "out.csv",
    "classify --store store.zarr --model classifier": "out.csv",
}
NEW_DIRECTORY_COMMANDS = [
    "train --store store.zarr --recipe scratch",
    "ablate --store store.zarr --recipe scratch",
    "classify --store store.zarr",
    "demo",
]


@pytest.mark.parametrize(("command", "file_name"), OUTPUT_FILES_BY_COMMAND.items())
class TestOutputFile:
    def test_user_file_is_preserved(self, run_cli, command, file_name):
        write_file(file_name, "user data")
        assert "--overwrite" in run_cli(*command.split(), "--out", file_name, status=1).stderr
        assert Path(file_name).read_text() == "user data"

    def test_file_replaced_with_overwrite_becomes_output_of_command(self, run_cli, command, file_name):
        write_file(file_name, "user data")
        run_cli(*command.split(), "--out", file_name, "--overwrite")
        assert Path(file_name).read_bytes() != b"user data"
        run_cli(*command.split(), "--out", file_name)

    def test_edited_output_is_preserved(self, run_cli, command, file_name):
        run_cli(*command.split(), "--out", file_name)
        edited_content = Path(file_name).read_bytes() + b"user data"
        write_file(file_name, edited_content)
        run_cli(*command.split(), "--out", file_name, status=1)
        assert Path(file_name).read_bytes() == edited_content


def test_output_of_another_command_is_refused(run_cli):
    run_cli("evaluate", "run", "--store", "store.zarr", "--out", "table.csv")
    result = run_cli("prep", "features", "--store", "store.zarr", "--out", "table.csv", status=1)
    assert "would overwrite" in result.stderr


@pytest.mark.parametrize("command", NEW_DIRECTORY_COMMANDS)
def test_user_directory_is_preserved(run_cli, command):
    write_file("results/scores.csv", "user data")
    assert "--out" in run_cli(*command.split(), "--out", "results", status=1).stderr
    assert read_tree("results") == {Path("results/scores.csv"): b"user data"}


@pytest.mark.parametrize("command", OUTPUT_FILES_BY_COMMAND)
def test_output_file_in_symlinked_store_is_refused(run_cli, command):
    files = read_tree("store.zarr")
    Path("link").symlink_to("store.zarr")
    assert "inside the store" in run_cli(*command.split(), "--out", "link/ledger.json", "--overwrite", status=1).stderr
    assert read_tree("store.zarr") == files


@pytest.mark.parametrize(
    "command",
    [
        *NEW_DIRECTORY_COMMANDS,
        "predict run source/0.jpg",
        "prep correct source/0.jpg",
        "prep download isic2017 --url http://127.0.0.1:{port}",
    ],
)
def test_output_directory_in_store_is_refused(run_cli, command):
    files = read_tree("store.zarr")
    result = run_cli(*command.format(port=find_free_port()).split(), "--out", "store.zarr/rgb", status=1)
    assert "inside the store" in result.stderr
    assert read_tree("store.zarr") == files
