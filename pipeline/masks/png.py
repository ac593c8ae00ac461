"""Encoding a run-length mask as an 8-bit PNG file without expanding it to pixels.

Pillow takes longer to encode the pixels than to decode a JPEG of the same size. Here each run becomes one literal and
back-references at distance 1, in DEFLATE's fixed Huffman codes (RFC 1951, sections 3.2.5 and 3.2.6).
"""

import io
import struct

import numpy as np
from PIL.PngImagePlugin import putchunk

from dermprep.pipeline.images.decode import create_text_chunks
from dermprep.pipeline.jit import jit_compile
from dermprep.pipeline.masks.rle import RunLengthMask

_MAX_MATCH_LENGTH = 258
_END_OF_BLOCK = 256
_ADLER_MODULUS = 65521


def encode_mask_png(mask: RunLengthMask, tags: dict[str, str]) -> bytes:
    """Return a PNG file with 255 on `mask` and 0 elsewhere, and `tags` as text chunks."""
    scanline_length = mask.width + 1  # a scanline starts with its filter type, which is 0 like the background
    runs = mask.split_into_rows()
    edges = (runs[:, 1:] + runs[:, :1] * scanline_length + 1).ravel()
    run_lengths = np.diff(edges, prepend=0, append=mask.height * scanline_length)
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    putchunk(file, b"IHDR", struct.pack(">IIBBBBB", mask.width, mask.height, 8, 0, 0, 0, 0))
    for chunk_type, content, _ in create_text_chunks(tags).chunks:
        putchunk(file, chunk_type, content)
    checksum = _compute_adler32(run_lengths).to_bytes(4)
    putchunk(file, b"IDAT", b"\x78\x01", _deflate_runs(run_lengths).tobytes(), checksum)
    putchunk(file, b"IEND")
    return file.getvalue()


@jit_compile
def _deflate_runs(run_lengths: np.ndarray) -> np.ndarray:
    """Return one DEFLATE block of alternating runs of 0 and 255."""
    out = np.zeros(2 * (run_lengths.sum() // _MAX_MATCH_LENGTH) + 6 * len(run_lengths) + 8, np.uint8)
    bit_offset = _write_bits(out, 0, 0b011, 3)  # the final block, with fixed codes
    for i, length in enumerate(run_lengths):
        remaining = length
        while remaining:
            if remaining == length or remaining < 3:
                bit_offset = _write_symbol(out, bit_offset, 255 * (i % 2))
                remaining -= 1
            else:
                bit_offset = _write_match(out, bit_offset, min(remaining, _MAX_MATCH_LENGTH))
                remaining -= min(remaining, _MAX_MATCH_LENGTH)
    return out[: (_write_symbol(out, bit_offset, _END_OF_BLOCK) + 7) // 8]


@jit_compile
def _write_match(out: np.ndarray, bit_offset: int, length: int) -> int:
    """Write a back-reference of `length` bytes. Five zero bits encode its distance of 1."""
    if length == _MAX_MATCH_LENGTH:
        return _write_symbol(out, bit_offset, 285) + 5
    extra_bit_count = 0
    while (length - 3) >> extra_bit_count >= 8:
        extra_bit_count += 1
    bit_offset = _write_symbol(out, bit_offset, 257 + 4 * extra_bit_count + ((length - 3) >> extra_bit_count))
    return _write_bits(out, bit_offset, length - 3, extra_bit_count) + 5


@jit_compile
def _write_symbol(out: np.ndarray, bit_offset: int, symbol: int) -> int:
    if symbol < 144:
        code, bit_count = symbol + 48, 8
    elif symbol < 256:
        code, bit_count = symbol + 256, 9
    elif symbol < 280:
        code, bit_count = symbol - 256, 7
    else:
        code, bit_count = symbol - 88, 8
    for bit in range(bit_count - 1, -1, -1):  # Huffman codes are packed from the most significant bit
        bit_offset = _write_bits(out, bit_offset, code >> bit, 1)
    return bit_offset


@jit_compile
def _write_bits(out: np.ndarray, bit_offset: int, value: int, bit_count: int) -> int:
    """Write the `bit_count` low bits of `value` at `bit_offset`, and return the offset after them."""
    for bit in range(bit_count):
        out[(bit_offset + bit) >> 3] |= (value >> bit & 1) << ((bit_offset + bit) & 7)
    return bit_offset + bit_count


@jit_compile
def _compute_adler32(run_lengths: np.ndarray) -> int:
    """Return the Adler-32 checksum (RFC 1950) of alternating runs of 0 and 255, in closed form for each run."""
    low = 1
    high = 0
    for i, length in enumerate(run_lengths):
        level = 255 * (i % 2)
        high = (high + length * low + level * (length * (length + 1) // 2 % _ADLER_MODULUS)) % _ADLER_MODULUS
        low = (low + length * level) % _ADLER_MODULUS
    return high << 16 | low
