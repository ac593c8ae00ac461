import io
import zlib

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from dermprep.pipeline.masks.png import encode_mask_png
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.predicted_masks import write_mask_png
from dermprep.pipeline.provenance.masks import decode_tags
from dermprep.pipeline.provenance.outputs import OutputDirectory


@given(st.lists(st.integers(0, 600), min_size=1, max_size=40), st.integers(1, 700))
@example(list(range(1, 262)), 40_000)
@example([0, 3_000_000], 3000)
@example([1] * 999, 7)
def test_encoded_mask_decodes_with_pillow_and_zlib(lengths, width):
    flat = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    mask = np.resize(flat, (max(-(-len(flat) // width), 1), width))
    content = encode_mask_png(RunLengthMask.from_array(mask), {"note": "naïve"})
    image = Image.open(io.BytesIO(content))
    assert (image.mode, image.info["note"]) == ("L", "naïve")
    assert np.array_equal(image, mask * 255)
    stream = content.partition(b"IDAT")[2][:-16]
    assert len(zlib.decompress(stream)) == mask.size + len(mask)  # unlike Pillow, zlib verifies the checksum


def test_embedded_record_supports_non_latin_names():
    directory = OutputDirectory("out", "predict")
    write_mask_png(directory, directory.create_record("痣.png"), RunLengthMask.create_empty(4, 4))
    assert decode_tags(Image.open("out/痣.png").info).name == "痣.png"
