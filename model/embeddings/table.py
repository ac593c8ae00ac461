"""`embed`: compute the embeddings that a store lacks, and return or export them with their image ids."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dermprep.model.embeddings.outputs import (
    GROUND_TRUTH_SOURCE,
    SEGMENTER_SOURCE,
    Embedder,
    SegmenterReference,
    limit_worker_count,
)
from dermprep.model.networks.encoder_spec import EncoderSpec
from dermprep.pipeline.building.extend import MeasurementOptions, add_outputs, get_failure_reason
from dermprep.pipeline.building.plan import DaskClient
from dermprep.pipeline.csv_io import encode_csv
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, write_atomically
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import check_output_file, write_output
from dermprep.pipeline.store.reader import Store, open_store


@dataclass
class Embeddings:
    """The embeddings of a store's N ready images.

    Attributes
    ----------
    ids : list of str
        The N image ids.
    image : numpy.ndarray
        Shape (N, E), float32: the embedding of each whole image. NaN for an image in `failed`.
    lesion : numpy.ndarray or None
        Shape (N, L), float32: the embedding of each lesion, NaN without a mask. None if lesions were not embedded.
    arrays : list of str
        The names of these arrays in the store.
    failed : dict of str to str
        Why an image of the store lacks an embedding, by id.

    Examples
    --------
    >>> embeddings = embed("cache/waterloo.zarr")
    >>> embeddings.image.ndim, embeddings.image.dtype.name, embeddings.failed
    (2, 'float32', {})
    """

    ids: list[str]
    image: np.ndarray
    lesion: np.ndarray | None
    arrays: list[str]
    failed: dict[str, str] = field(default_factory=dict)

    def write(self, path: StrPath) -> None:
        """Write the embeddings with their ids.

        Parameters
        ----------
        path
            An ``.npz`` file, which gets the arrays ``id``, ``image`` and ``lesion``. Any other suffix gets CSV.
        """
        write_atomically(path, self.to_bytes(Path(path).suffix))

    def to_bytes(self, suffix: str) -> bytes:
        """Return the content of an NPZ file if `suffix` is ``.npz``, or else of a CSV file."""
        arrays = {"image": self.image} | ({} if self.lesion is None else {"lesion": self.lesion})
        if suffix.lower() == ".npz":
            buffer = io.BytesIO()
            np.savez(buffer, allow_pickle=False, id=np.array(self.ids), **arrays)
            return buffer.getvalue()
        header = [f"{name}_{index}" for name, values in arrays.items() for index in range(values.shape[1])]
        rows = zip(self.ids, np.hstack(list(arrays.values())), strict=True)
        return encode_csv(["id", *header], ([image_id, *values.tolist()] for image_id, values in rows))


def embed(
    store: StrPath,
    out: StrPath | None = None,
    *,
    encoder: str | None = None,
    weights: StrPath | None = None,
    segmenter: StrPath | None = None,
    lesions: bool | None = None,
    device: str | None = None,
    overwrite: bool = False,
    source: StrPath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: DaskClient | None = None,
    progress: Progress = SILENT,
) -> Embeddings:
    """Add a pretrained encoder's image and lesion embeddings to a store, and return them.

    Only the embeddings that the store lacks are computed, from the source images.

    Parameters
    ----------
    store
        The store's path or fsspec URL.
    out
        An ``.npz`` or ``.csv`` file to export them to.
    encoder
        The name of a timm model. Defaults to DINOv2 ViT-S.
    weights
        The encoder's ``.safetensors`` file. By default timm's weights are downloaded.
    segmenter
        A run, ``"pretrained"`` or an exported file whose masks locate the lesions, in place of the ground truth.
    lesions
        Whether to embed the lesions too. By default they are embedded if there are masks.
    device
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. Defaults to the fastest available.
    overwrite
        Replace `out` even if this function did not write it.
    source
        The current location of the store's source, if it has moved.
    workers, scheduler, client, progress
        Where to compute, and where to report progress. See `dermprep.pipeline.build`.

    Returns
    -------
    Embeddings

    Examples
    --------
    >>> embeddings = embed("cache/waterloo.zarr")
    >>> len(embeddings.ids) == len(embeddings.image) == len(embeddings.lesion), embeddings.arrays
    (True, ['embedding', 'lesion_embedding'])
    """
    if out and Path(out).suffix.lower() not in (".npz", ".csv"):
        raise DermprepError(f"`out={str(out)!r}` must end in .npz or .csv.")
    if out:
        check_output_file(out, "embed", overwrite)
    elif overwrite:
        raise DermprepError("`overwrite=True` has no effect without `out=`.")
    if segmenter and lesions is False:
        raise DermprepError(f"`segmenter={str(segmenter)!r}` and `lesions=False` are mutually exclusive.")
    reader = open_store(store)
    indices = reader.select()
    has_masks = bool(reader.select(masked=True))
    if lesions and not (segmenter or has_masks):
        raise DermprepError(f"`lesions=True` needs masks, and {reader} has none. Pass a `segmenter=`.")
    embedder = Embedder(EncoderSpec.from_name(encoder, weights), device)
    outputs = [embedder.declare_image_output(reader)]
    dependencies = []
    if segmenter:
        dependencies = SegmenterReference.from_path(segmenter, device, weights).declare_outputs()[:1]
        outputs.append(embedder.declare_lesion_output(SEGMENTER_SOURCE, reader))
    elif has_masks and lesions is not False:
        outputs.append(embedder.declare_lesion_output(GROUND_TRUTH_SOURCE, reader))
    options = limit_worker_count(MeasurementOptions(workers, scheduler, client, progress, source))
    add_outputs(reader.directory, [*dependencies, *outputs], dict.fromkeys(indices), options)

    reader = open_store(store)
    names = [output.name for output in outputs]
    image, *lesion = (read_output_or_nan(reader, name, indices) for name in names)
    failed = reader.get_failures() | find_output_failures(reader, names, indices)
    embeddings = Embeddings([reader.ids[index] for index in indices], image, next(iter(lesion), None), names, failed)
    if out:
        content = embeddings.to_bytes(Path(out).suffix)
        input_digest = reader.compute_input_digest(indices)
        write_output(out, content, "embed", overwrite=overwrite, model_id=embedder.version, input_digest=input_digest)
    return embeddings


def find_output_failures(store: Store, names: Sequence[str], row_indices: Sequence[int]) -> dict[str, str]:
    """Return, by id, why any of `row_indices` lacks one of the outputs `names`."""
    rows = [store.rows[index] for index in row_indices]
    return {
        row.id: get_failure_reason(row, name)
        for name in reversed(names)  # the first failure is the cause of the others
        for row in rows
        if name not in row.outputs
    }


def read_output_or_nan(store: Store, name: str, row_indices: Sequence[int]) -> np.ndarray:
    """Return the output `name` of `row_indices`, with NaN for those that lack it. Raises if all do."""
    has_value = np.array([name in store.rows[index].outputs for index in row_indices], bool)
    if row_indices and not has_value.any():
        reason = get_failure_reason(store.rows[row_indices[0]], name)
        raise DermprepError(f"No image of {store} has its {name}: {reason}")
    values = np.full((len(row_indices), *store.outputs[name].shape), np.nan, store.outputs[name].dtype)
    values[has_value] = store.read_rows(name, np.array(row_indices, int)[has_value].tolist())
    return values
