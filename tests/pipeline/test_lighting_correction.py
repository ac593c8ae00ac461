from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.pipeline import DermprepError, compute_channels, correct
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import write_file

RGB = generate_lesion(0)[0]


@pytest.fixture(autouse=True)
def write_input_image(isolate_working_directory):
    write_file("in/patient/a.png", RGB)


def test_value_of_output_equals_corrected_v_channel():
    correct("in", "out")
    value = np.asarray(Image.open("out/patient/a.png")).max(axis=2)
    assert np.abs(value - 255 * compute_channels(RGB)["corrected_v"]).max() <= 0.501


def test_invalid_image_fails_alone():
    write_file("in/invalid.jpg", b"")
    result = correct("in", "out")
    assert result.written == ["patient/a"]
    assert "invalid.jpg is empty" in result.failed["invalid"]


def test_stages_option_writes_figure():
    correct("in", "out", stages=True)
    assert Image.open("out/patient/a_stages.png").width > 1000


def test_second_call_replaces_output():
    correct("in", "out")
    assert correct("in", "out").written == ["patient/a"]


@pytest.mark.parametrize("out", ["in", "other"], ids=["input", "unrelated file"])
def test_file_without_provenance_is_not_overwritten(out):
    original = write_file(f"{out}/patient/a.png", RGB).read_bytes()
    with pytest.raises(DermprepError, match="would overwrite"):
        correct("in", out)
    assert Path(out, "patient/a.png").read_bytes() == original
