"""The provenance record, and the append-only JSON Lines logs that hold it. This module imports no numerical library.

Each output directory has a log. The record of a predicted mask is also copied into the PNG file and into a per-user
log, because masks are copied without hidden files and image editors drop PNG text chunks.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

LOG_NAME = ".dermprep-provenance"
LEGACY_LOG_NAME = ".dermprep-predictions"  # releases 0.2 to 0.4; its lines decode as `ProvenanceRecord`
LOG_NAMES = (LEGACY_LOG_NAME, LOG_NAME)
PREDICT_COMMAND = "predict"


class ProvenanceRecord(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The origin of one output file. A field that does not apply, or was not recorded, is empty.

    Attributes
    ----------
    command
        The command that wrote the file.
    name
        The file's POSIX path, relative to the directory of the log.
    file_digest
        The digest of the file's bytes.
    model_id
        The identity of the model's weights and post-processing.
    input_digest
        The digest of the input: one image file, or the image files of a store's rows.
    image_id
        The id of the input image.
    mask_digest
        The digest of a predicted mask's pixels, which does not change when the file is encoded again.
    is_polygon
        Whether that mask was written as polygons.
    boxes
        The top, left, bottom and right of each box that prompted the mask.
    timestamp
        When the command started, in seconds since the epoch.
    """

    command: str = PREDICT_COMMAND
    name: str = ""
    file_digest: str = field(default="", name="file")
    model_id: str = field(default="", name="segmenter")
    input_digest: str = field(default="", name="image")
    image_id: str = field(default="", name="id")
    mask_digest: str = field(default="", name="mask")
    is_polygon: bool = False
    boxes: tuple[tuple[int, int, int, int], ...] = ()
    timestamp: float = 0.0


_DECODER = msgspec.json.Decoder(ProvenanceRecord)


def decode_records(content: bytes) -> Iterator[ProvenanceRecord]:
    """Yield the records of a log, skipping lines that a kill or a full disk truncated."""
    for line in content.splitlines():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield _DECODER.decode(line)


def read_log(path: Path) -> list[ProvenanceRecord]:
    """Return the records of the log at `path`, oldest first. A missing log has none."""
    try:
        return list(decode_records(path.read_bytes()))
    except FileNotFoundError, NotADirectoryError:
        return []


def append_record(path: Path, record: ProvenanceRecord) -> None:
    """Append `record` to the log at `path`."""
    try:
        if not os.path.exists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            file.write(b"\n" + msgspec.json.encode(record))  # a leading newline terminates a truncated line
    except OSError as error:
        error.filename = str(path)
        raise


def get_user_directory() -> Path:
    """Return the per-user state directory, such as ``~/.local/state/dermprep``."""
    from platformdirs import user_state_path

    return user_state_path("dermprep")


def get_user_log() -> Path:
    """Return the path of the per-user log of predicted masks."""
    return get_user_directory() / "predictions"
