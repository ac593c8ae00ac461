import os
import threading
from pathlib import Path

import pytest

from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.provenance.outputs import OutputDirectory, lock_directory, was_written, write_output
from dermprep.pipeline.provenance.records import LOG_NAME
from tests.helpers import wait_until, write_file
from tests.pipeline.provenance.helpers import simulate_full_disk


def test_record_has_model_and_input_digest():
    write_output("out/a.csv", b"content", "evaluate", model_id="model", input_digest="input")
    record = OutputDirectory("out", "evaluate").verify_file("a.csv")
    assert (record.model_id, record.input_digest, record.file_digest) == ("model", "input", compute_digest(b"content"))


def test_truncated_log_line_does_not_hide_later_records():
    write_file(f"out/{LOG_NAME}", '{"command":"eval')
    write_output("out/a.csv", b"content", "evaluate")
    assert was_written(Path("out/a.csv"), "evaluate")


@pytest.mark.parametrize("name", ["a" * 251 + ".csv", os.fsdecode(b"\xff.csv")], ids=["255 bytes", "invalid UTF-8"])
def test_any_valid_file_name_is_recorded(name):
    write_output(name, b"content", "evaluate")
    assert was_written(Path(name), "evaluate")


def test_file_is_not_written_when_its_record_cannot_be():
    Path("out").mkdir()
    Path("out", LOG_NAME).symlink_to("missing/log")
    with pytest.raises(OSError, match=LOG_NAME):
        write_output("out/a.csv", b"content", "evaluate")
    assert not Path("out/a.csv").exists()


def test_failed_write_leaves_previous_version_replaceable(monkeypatch):
    write_output("a.csv", b"first", "evaluate")
    simulate_full_disk(monkeypatch, "a.csv")
    with pytest.raises(OSError):
        write_output("a.csv", b"second", "evaluate")
    assert was_written(Path("a.csv"), "evaluate")


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot lock a directory")
def test_second_writer_waits_for_lock(caplog):
    caplog.set_level("INFO", "dermprep")
    events = []

    def acquire_second_lock():
        with lock_directory(Path("out")):
            events.append("second")

    thread = threading.Thread(target=acquire_second_lock)
    with lock_directory(Path("out")):
        thread.start()
        wait_until(lambda: "Waiting" in caplog.text)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]
