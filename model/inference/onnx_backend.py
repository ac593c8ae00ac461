"""Inference with ONNX Runtime, and the format of the files that `export` writes. Imports no torch."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import msgspec
import numpy as np

from dermprep.model.inference.segmenter import SegmenterSpec
from dermprep.pipeline.errors import DermprepError, check_format_version
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.outputs.registry import get_scale

EXPORT_FORMAT_VERSION = 3  # the latest. Formats 1 and 2 lack only keys that have defaults
SPEC_METADATA_KEY = "dermprep"
CLASSIFIER_METADATA_KEY = "dermprep_classifier"
MAPS_OUTPUT_NAME = "outlines"  # the (N, maps, S, S) probabilities
DIGEST_MARKER = b"dermprep-digest:"  # in the metadata, followed by the digest of all other bytes of the file
DIGEST_LENGTH = 16
_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_IMPORT_LOCK = threading.Lock()


class OnnxBackend:
    """A `Backend` that runs the serialized ONNX model `content` on `thread_count` CPU threads. 0 means all cores."""

    def __init__(self, content: bytes, thread_count: int) -> None:
        onnxruntime = _import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the same cores decode images
        self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        inputs = {name: values.astype(np.float32) / get_scale(name).divisor for name, values in arrays.items()}
        return self.session.run([MAPS_OUTPUT_NAME], inputs)[0]


def is_exported(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` names an ONNX file, as opposed to a run directory."""
    return Path(path).is_file() or Path(path).suffix.lower() == ".onnx"


def load_onnx_file(path: Path, thread_count: int) -> tuple[SegmenterSpec, OnnxBackend]:
    """Verify the digest and format version of the file that `export` wrote at `path`, and load it."""
    if not path.is_file():
        raise DermprepError(f"{path} does not exist. Write it with `dermprep export RUN --out {path.name}`.")
    content = path.read_bytes()
    if DIGEST_MARKER not in content:
        raise DermprepError(f"{path} is neither a run directory nor a complete file from `dermprep export`.")
    if embed_digest(content) != content:
        raise DermprepError(f"{path} is damaged, or was modified after it was exported. Restore it, or export again.")
    backend = OnnxBackend(content, thread_count)
    metadata = backend.session.get_modelmeta().custom_metadata_map
    if CLASSIFIER_METADATA_KEY in metadata:
        raise DermprepError(f"{path} is a classifier, and predicts no masks. Pass a segmentation run or its export.")
    fields = msgspec.json.decode(metadata[SPEC_METADATA_KEY])
    check_format_version(path, fields["format_version"], EXPORT_FORMAT_VERSION)
    return msgspec.convert(fields, SegmenterSpec), backend


def embed_digest(content: bytes) -> bytes:
    """Return `content` with its digest written after its last `DIGEST_MARKER`. ONNX itself has no checksum."""
    start = content.rfind(DIGEST_MARKER) + len(DIGEST_MARKER)
    prefix = content[:start]
    suffix = content[start + DIGEST_LENGTH :]
    return prefix + compute_digest(prefix + suffix).encode() + suffix


def _import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime with its telemetry disabled, and leave `os.environ` unchanged.

    It reads ORT_DISABLE_TELEMETRY once, during the import. Without it, the import writes a device id and starts a
    thread that uploads to Microsoft, which `disable_telemetry_events` does not stop. That call only suppresses the
    events of our sessions where the caller has imported ONNX Runtime first.
    """
    with _IMPORT_LOCK:
        previous_value = os.environ.get(_TELEMETRY_VARIABLE)
        os.environ[_TELEMETRY_VARIABLE] = "1"
        try:
            import onnxruntime
        finally:
            if previous_value is None:
                del os.environ[_TELEMETRY_VARIABLE]
            else:
                os.environ[_TELEMETRY_VARIABLE] = previous_value
    onnxruntime.disable_telemetry_events()
    return onnxruntime
