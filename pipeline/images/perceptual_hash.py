"""A perceptual hash that matches an image after recompression, resizing, flips and 90-degree rotations.

A hash is 44 bytes, in hexadecimal: the mean RGB of each quadrant, then 256 bits that mark the inner cells of an
18 x 18 grid that are brighter than the mean of their four neighbors. The colors select candidate pairs, and the bits
distinguish similar lesions.
"""

from collections.abc import Iterator, Sequence

import numpy as np

MAX_COLOR_DIFFERENCE = 3  # 8-bit levels
MAX_JACCARD_DISTANCE = 0.3  # between the sets of bits
MIN_BIT_COUNT = 24  # an image with fewer set bits matches only by its exact pixels
MAX_BRUTE_FORCE_COUNT = 4096  # images; comparing all pairs of these takes less time than importing numba
BLOCK_SIZE = 32  # images that are compared with all later ones at once
_COLOR_BYTES = 12
_HASH_BYTES = 44


def compute_perceptual_hash(rgb: np.ndarray) -> str:
    """Return the hash of a uint8 (H, W, 3) image."""
    from dermprep.pipeline.images.resize import resize_area

    grid = resize_area(rgb, 18, 18).sum(axis=2, dtype=np.int32)
    neighbor_sums = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    return (resize_area(rgb, 2, 2).tobytes() + np.packbits(4 * grid[1:-1, 1:-1] > neighbor_sums).tobytes()).hex()


def find_similar_pairs(hashes: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices whose `hashes` match: a spanning tree of each cluster, so n - 1 pairs for n duplicates.

    Use `find_connected_components` to test whether two images are in one cluster.
    """
    hash_bytes = _decode_hashes(hashes)
    # Matching hashes share most of their set bits, so neither can have far fewer than `MIN_BIT_COUNT`.
    bit_counts = np.bitwise_count(hash_bytes[:, _COLOR_BYTES:]).sum(axis=1)
    indices = np.flatnonzero(bit_counts >= (1 - MAX_JACCARD_DISTANCE) * MIN_BIT_COUNT)
    if len(indices) < 2:
        return
    color_grids = hash_bytes[indices, :_COLOR_BYTES].reshape(-1, 2, 2, 3).astype(np.int16)
    bit_grids = np.unpackbits(hash_bytes[indices, _COLOR_BYTES:], axis=1).reshape(-1, 16, 16)
    colors = [grids.reshape(-1, _COLOR_BYTES) for grids in _list_dihedral_transforms(color_grids)]
    bits = [
        np.packbits(grids.reshape(-1, 256), axis=1).view(np.uint64) for grids in _list_dihedral_transforms(bit_grids)
    ]
    cluster_ids = np.arange(len(indices))
    members: dict[int, list[int]] = {}
    for first, second in _find_candidates(_get_invariant_colors(hash_bytes[indices]), cluster_ids):
        for transformed_colors, transformed_bits in zip(colors, bits, strict=True):
            is_close = np.abs(colors[0][first] - transformed_colors[second]).max(axis=1) <= MAX_COLOR_DIFFERENCE
            left, right = first[is_close], second[is_close]
            union_counts = np.bitwise_count(bits[0][left] | transformed_bits[right]).sum(axis=1)
            hamming_distances = np.bitwise_count(bits[0][left] ^ transformed_bits[right]).sum(axis=1)
            is_match = (union_counts >= MIN_BIT_COUNT) & (hamming_distances <= MAX_JACCARD_DISTANCE * union_counts)
            for i, j in zip(left[is_match].tolist(), right[is_match].tolist(), strict=True):
                if cluster_ids[i] != cluster_ids[j]:
                    _merge_clusters(cluster_ids, members, int(cluster_ids[i]), int(cluster_ids[j]))
                    yield int(indices[i]), int(indices[j])


def find_color_neighbors(hashes: Sequence[str], queries: Sequence[str]) -> list[int]:
    """Return the indices of the `hashes` whose colors are close enough to match one of a few `queries`."""
    points = _get_invariant_colors(_decode_hashes(hashes))
    is_neighbor = np.zeros(len(points), bool)
    for query in _get_invariant_colors(_decode_hashes(queries)):
        candidates = np.flatnonzero(np.abs(points[:, 0] - query[0]) <= MAX_COLOR_DIFFERENCE)
        is_neighbor[candidates[np.abs(points[candidates] - query).max(axis=1) <= MAX_COLOR_DIFFERENCE]] = True
    return np.flatnonzero(is_neighbor).tolist()


def _decode_hashes(hashes: Sequence[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(len(hashes), _HASH_BYTES)


def _get_invariant_colors(hash_bytes: np.ndarray) -> np.ndarray:
    """Return the (N, 12) colors, sorted over the quadrants so that flips and rotations do not change them."""
    return np.sort(hash_bytes[:, :_COLOR_BYTES].reshape(-1, 4, 3), axis=1).reshape(-1, _COLOR_BYTES).astype(np.int16)


def _list_dihedral_transforms(grids: np.ndarray) -> list[np.ndarray]:
    """Return the eight flips and rotations of (N, H, W, ...) `grids`, starting with the identity."""
    return [np.ascontiguousarray(np.rot90(flip, k, (1, 2))) for flip in (grids, grids[:, ::-1]) for k in range(4)]


def _find_candidates(points: np.ndarray, cluster_ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of index pairs that are close in color, and whose `cluster_ids` differ at that time."""
    if len(points) > MAX_BRUTE_FORCE_COUNT:
        from dermprep.pipeline.images.neighbors import find_close_pairs

        yield from find_close_pairs(points, MAX_COLOR_DIFFERENCE, cluster_ids)
        return
    coordinates = np.ascontiguousarray(points.T[::5])
    for start in range(0, len(points), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        is_close = (np.abs(coordinates[:, block, None] - coordinates[:, None, start:]) <= MAX_COLOR_DIFFERENCE).all(0)
        first, second = np.nonzero(is_close & (cluster_ids[block, None] != cluster_ids[start:]))
        yield start + first[first < second], start + second[first < second]


def _merge_clusters(cluster_ids: np.ndarray, members: dict[int, list[int]], first_id: int, second_id: int) -> None:
    """Relabel the smaller cluster. `members` maps ids to indices; a cluster's id is its first member.

    SciPy's `DisjointSet` does not expose the flat `cluster_ids` array that the candidate search reads.
    """
    smaller, larger = sorted((members.pop(first_id, [first_id]), members.pop(second_id, [second_id])), key=len)
    cluster_ids[smaller] = larger[0]
    larger.extend(smaller)
    members[larger[0]] = larger
