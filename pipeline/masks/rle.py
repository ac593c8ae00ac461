"""Run-length encoded (RLE) binary masks, which are small enough to store at native size and fast to compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.images.resize import resize_nearest
from dermprep.pipeline.jit import jit_compile


@dataclass(frozen=True, eq=False)
class RunLengthMask:
    """A binary mask of shape (`height`, `width`).

    Attributes
    ----------
    edges
        The row-major pixel indices start, stop, start, stop, ... of the foreground runs.
    """

    height: int
    width: int
    edges: np.ndarray

    @classmethod
    def from_array(cls, mask: np.ndarray) -> Self:
        """Encode a boolean (H, W) array."""
        starts, values = find_value_runs(np.ascontiguousarray(mask, bool).view(np.uint8))
        return cls.from_runs(mask.shape, starts, values > 0)

    @classmethod
    def create_empty(cls, height: int, width: int) -> Self:
        return cls(height, width, np.empty(0, np.int64))

    @classmethod
    def from_runs(cls, shape: tuple[int, ...], starts: np.ndarray, is_foreground: np.ndarray) -> Self:
        """Encode consecutive runs that begin at the row-major indices `starts`, merging adjacent foreground runs."""
        states = np.concatenate(([False], is_foreground, [False]))
        return cls(shape[0], shape[1], np.append(starts, shape[0] * shape[1])[states[1:] != states[:-1]])

    @classmethod
    def from_scores(cls, scores: np.ndarray, threshold: float, height: int, width: int) -> Self:
        """Threshold the 2-D `scores` as if they had first been upsampled bilinearly to (`height`, `width`)."""
        margins = np.pad(scores.astype(np.float64) - threshold, 1, mode="edge")
        return cls(height, width, _find_zero_crossings(margins, height, width))

    @classmethod
    def from_votes(cls, masks: Sequence[RunLengthMask], min_count: int) -> Self:
        """Return the pixels that at least `min_count` of `masks` cover. All `masks` have the same size."""
        edges = np.concatenate([mask.edges for mask in masks])
        starts, inverse = np.unique(edges, return_inverse=True)
        vote_counts = np.bincount(inverse, np.resize([1, -1], len(edges)), len(starts)).cumsum()
        return cls.from_runs((masks[0].height, masks[0].width), starts, vote_counts >= min_count)

    @classmethod
    def from_text(cls, text: str) -> Self:
        numbers = np.array(text.split(), np.int64)
        return cls(int(numbers[0]), int(numbers[1]), np.cumsum(numbers[2:]))

    def to_text(self) -> str:
        """Return the height, the width and the run lengths, starting with background, separated by spaces.

        The last background run is omitted, since the size implies it.
        """
        numbers = [self.height, self.width, *np.diff(self.edges, prepend=0).tolist()]
        return msgspec.json.encode(numbers)[1:-1].replace(b",", b" ").decode()  # 5x as fast as `str.join`

    @property
    def area(self) -> int:
        return int(self.edges[1::2].sum() - self.edges[::2].sum())

    def __or__(self, other: RunLengthMask) -> RunLengthMask:
        return unite_masks([self, other])

    def __and__(self, other: RunLengthMask) -> RunLengthMask:
        return RunLengthMask.from_votes([self, other], 2)

    def __sub__(self, other: RunLengthMask) -> RunLengthMask:
        return self & other.to_inverted() if len(other.edges) else self

    def count_intersection(self, other: RunLengthMask) -> int:
        """Return the number of pixels that are in both masks."""
        exclusive_or = RunLengthMask(self.height, self.width, np.sort(np.concatenate([self.edges, other.edges])))
        return (self.area + other.area - exclusive_or.area) // 2

    def to_transposed(self) -> RunLengthMask:
        """Return the transpose. Its edges are the pixels that differ from the one above, which are few."""
        changes = np.sort(np.concatenate([self.edges, self.edges + self.width]))
        rows, columns = np.divmod(_concatenate_ranges(changes[::2], changes[1::2]), self.width)
        edges, counts = np.unique(columns * self.height + rows, return_counts=True)
        return RunLengthMask(self.width, self.height, edges[counts == 1])  # a run may continue in the next row

    def split_into_rows(self) -> np.ndarray:
        """Return the (N, 3) row, start and stop of each run, after splitting the runs at the ends of rows."""
        first_rows = self.edges[::2] // self.width
        stop_rows = (self.edges[1::2] - 1) // self.width + 1
        rows = _concatenate_ranges(first_rows, stop_rows)
        columns = np.repeat(self.edges.reshape(-1, 2), stop_rows - first_rows, axis=0) - rows[:, None] * self.width
        return np.column_stack([rows, columns.clip(0, self.width)])

    def find_border_pixels(self) -> np.ndarray:
        """Return the (N, 2) row and column of each pixel that is 4-adjacent to the background or the image's edge."""
        if not len(self.edges):
            return np.empty((0, 2), np.int64)
        rows, starts, stops = self.split_into_rows().T
        run_interiors = (np.column_stack([starts + 1, stops - 1]) + rows[:, None] * self.width)[stops - starts > 2]
        shifted_edges = [run_interiors.ravel(), self.edges + self.width, self.edges - self.width]
        eroded = RunLengthMask.from_votes([RunLengthMask(self.height, self.width, x) for x in shifted_edges], 3)
        edges = np.sort(np.concatenate([self.edges, eroded.edges]))
        return np.column_stack(np.divmod(_concatenate_ranges(edges[::2], edges[1::2]), self.width))

    def to_inverted(self) -> RunLengthMask:
        return RunLengthMask(self.height, self.width, np.setxor1d(self.edges, [0, self.height * self.width]))

    def to_cropped(self, box: Box) -> RunLengthMask:
        """Return the part `box` of the mask."""
        return self._shift_into_canvas(-box.top, -box.left, *box.shape)

    def to_embedded(self, box: Box, height: int, width: int) -> RunLengthMask:
        """Return a mask of (`height`, `width`) that has this one at `box`, and is empty elsewhere."""
        return self._shift_into_canvas(box.top, box.left, height, width)

    def _shift_into_canvas(self, row_offset: int, column_offset: int, height: int, width: int) -> RunLengthMask:
        if (row_offset, column_offset, height, width) == (0, 0, self.height, self.width):
            return self
        runs = self.split_into_rows()
        rows = runs[:, 0] + row_offset
        columns = (runs[:, 1:] + column_offset).clip(0, width)
        edges = (columns + rows[:, None] * width)[(rows >= 0) & (rows < height)]
        edges, counts = np.unique(edges, return_counts=True)  # an empty run and adjacent runs have equal edges
        return RunLengthMask(height, width, edges[counts % 2 == 1])

    def to_array(self) -> np.ndarray:
        """Return the (H, W) uint8 image, with 255 on the mask and 0 elsewhere."""
        out = np.zeros((self.height, self.width), np.uint8)
        _fill_runs(out.reshape(-1), self.edges)
        return out

    def to_resized_array(self, height: int, width: int, resample: str = "area") -> np.ndarray:
        """Return a boolean (`height`, `width`) array. With ``area``, a pixel is set if half of it is covered."""
        if resample == "nearest":
            return resize_nearest(self.to_array(), height, width) > 0
        return 2 * self.compute_coverage(height, width) >= self.height * self.width

    def compute_coverage(self, height: int, width: int) -> np.ndarray:
        """Return the covered area of each pixel of a (`height`, `width`) grid. The maximum is H * W."""
        return _compute_coverage(self.edges, self.height, self.width, height, width)


def unite_masks(masks: Sequence[RunLengthMask]) -> RunLengthMask:
    """Return the union of one or more `masks` of the same size."""
    return masks[0] if len(masks) == 1 else RunLengthMask.from_votes(masks, 1)


def find_value_runs(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat start index and the value of each run of equal values in a contiguous uint8 array."""
    flat = levels.reshape(-1).view()
    flat.flags.writeable = False
    starts = _find_run_starts(flat, flat[: flat.size // 64 * 64].view(np.uint64).reshape(-1, 8))
    return starts, flat[starts]


def _concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of ``arange(start, stop)`` for each pair."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


@jit_compile
def _find_run_starts(flat: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """`blocks` views `flat` as rows of eight 64-bit words. Most blocks hold a single value, and are skipped."""
    starts = [0]
    level = flat[0]
    for block in range(len(blocks) + 1):
        if block < len(blocks):
            repeated_level = np.uint64(level) * np.uint64(0x0101010101010101)
            difference = np.uint64(0)
            for word in range(8):
                difference |= blocks[block, word] ^ repeated_level
            if not difference:
                continue
        for i in range(64 * block, min(64 * block + 64, len(flat))):
            if flat[i] != level:
                level = flat[i]
                starts.append(i)
    return np.array(starts)


@jit_compile
def _fill_runs(flat: np.ndarray, edges: np.ndarray) -> None:
    for i in range(0, len(edges), 2):
        flat[edges[i] : edges[i + 1]] = 255


@jit_compile
def _compute_coverage(edges: np.ndarray, row_count: int, column_count: int, height: int, width: int) -> np.ndarray:
    """Return the covered area of each pixel of a (height, width) grid. A whole pixel is row_count * column_count."""
    deltas = np.zeros((height, width + 2), np.int64)
    for i in range(0, len(edges), 2):
        for row in range(edges[i] // column_count, (edges[i + 1] - 1) // column_count + 1):
            first, first_offset = divmod(max(edges[i] - row * column_count, 0) * width, column_count)
            last, last_offset = divmod(min(edges[i + 1] - row * column_count, column_count) * width, column_count)
            for y in range(row * height // row_count, ((row + 1) * height - 1) // row_count + 1):
                weight = min((row + 1) * height, (y + 1) * row_count) - max(row * height, y * row_count)
                deltas[y, first] += weight * (column_count - first_offset)
                deltas[y, first + 1] += weight * first_offset
                deltas[y, last] -= weight * (column_count - last_offset)
                deltas[y, last + 1] -= weight * last_offset
    for y in range(height):
        for x in range(1, width):
            deltas[y, x] += deltas[y, x - 1]
    return deltas[:, :width]


@jit_compile
def _find_zero_crossings(margins: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the row-major indices at which the bilinear upsampling of the edge-padded `margins` changes sign."""
    row_count = margins.shape[0] - 2
    column_count = margins.shape[1] - 2
    edges = [0][:0]
    is_foreground = False
    for y in range(height):
        source_y = (y + 0.5) * row_count / height + 0.5
        top = int(source_y)
        weight = source_y - top
        for column in range(column_count + 1):
            left = margins[top, column] * (1 - weight) + margins[top + 1, column] * weight
            right = margins[top, column + 1] * (1 - weight) + margins[top + 1, column + 1] * weight
            if (left > 0) == is_foreground and (right > 0) == is_foreground:
                continue
            # The pixels whose centers lie between the two samples.
            start = ((2 * column - 1) * width + column_count - 1) // (2 * column_count)
            stop = ((2 * column + 1) * width + column_count - 1) // (2 * column_count)
            for x in range(max(start, 0), min(stop, width)):
                if (left + (right - left) * ((x + 0.5) * column_count / width + 0.5 - column) > 0) != is_foreground:
                    is_foreground = not is_foreground
                    edges.append(y * width + x)
    if is_foreground:
        edges.append(height * width)
    return np.array(edges)
