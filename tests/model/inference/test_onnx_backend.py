"""ONNX Runtime is imported with its telemetry disabled."""

import os
import subprocess
import sys

import pytest

from dermprep.model.inference.onnx_backend import DIGEST_MARKER, _import_onnxruntime, embed_digest
from tests.helpers import write_file

TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
# It replaces the library, so that a regression contacts no host.
STUB_MODULE = f"import os\nprint(os.environ.get({TELEMETRY_VARIABLE!r}), flush=True)\nos._exit(0)"


def test_load_disables_telemetry_before_first_import(monkeypatch):
    write_file("onnxruntime.py", STUB_MODULE)
    write_file("model.onnx", embed_digest(DIGEST_MARKER))
    monkeypatch.delenv(TELEMETRY_VARIABLE)
    program = "import dermprep.model; dermprep.model.load('model.onnx')"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


@pytest.mark.parametrize("environment", [{}, {TELEMETRY_VARIABLE: "0"}])
def test_environment_is_restored_after_import(monkeypatch, environment):
    _import_onnxruntime()
    monkeypatch.setattr(os, "environ", dict(environment))
    _import_onnxruntime()
    assert os.environ == environment


def test_installed_library_creates_no_device_id(tmp_path):
    """The library disables its telemetry in CI, so the child gets none of our variables. It exits before any upload."""
    program = "import os, dermprep.model.inference.onnx_backend as m; m._import_onnxruntime(); os._exit(0)"
    subprocess.run([sys.executable, "-c", program], env={"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.rglob("deviceid")) == []
