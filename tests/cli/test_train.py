import shutil

from tests.helpers import start_cli, write_file

TINY_RUN_OPTIONS = ("--recipe", "scratch", "--width", 2, "--epochs", 1, "--device", "cpu")


def test_train_reports_device_and_failed_images_without_source(run_cli, source_directory, build_store):
    write_file(source_directory / "images/corrupt.jpg", b"x")
    store = build_store().store
    shutil.rmtree(source_directory)
    result = run_cli("train", "--store", store, *TINY_RUN_OPTIONS)
    assert result.stderr.startswith("Training on cpu")
    assert "1 failed to build" in result.stderr
    assert "runs/store-scratch" in result.stdout


def test_process_prints_nothing_after_next_command(lesion_store):
    process = start_cli("train", "--store", lesion_store, *TINY_RUN_OPTIONS)
    assert process.communicate()[0].splitlines()[-1].startswith("Next: dermprep evaluate")
