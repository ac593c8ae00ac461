"""Detecting leakage: matching a model's training images, and their patients, in any store."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from dermprep.model.data.samples import Sample, create_samples
from dermprep.pipeline.grouping import find_connected_components
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.images.perceptual_hash import find_similar_pairs
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.store.reader import Store
from dermprep.pipeline.store.rows import Row

NO_GROUPS_NOTE = "No patient groups were given, so one patient may have images in several splits."
# The image ids of public datasets, in upper case. Other ids, such as IMG_0001, recur across datasets.
ISIC_ID_PATTERN = re.compile(r"ISIC_\d{7}")
PAD_ID_PATTERN = re.compile(r"(?P<patient>PAT_\d+)_\d+_\d+")  # PAD-UFES-20


class ImageIdentity(Struct, frozen=True, array_like=True):
    """The keys by which an image is matched in another store. It is stored as an array, so field order is fixed.

    In a shared run, `id` is empty. So are `perceptual_hash` and `groups`, unless the image is from a public dataset.
    """

    id: str
    split: str
    pixel_digest: str  # of the stored RGB array
    perceptual_hash: str
    groups: tuple[str, ...] = ()  # digests of the group keys, so that a run directory holds no patient name
    file_digest: str = ""  # of the source file, which is the same in a store of any size
    store_index: int = 0  # among the run's stores
    public_id_digest: str = ""  # in a shared run, from `compute_public_id_digest`

    @property
    def is_anonymized(self) -> bool:
        return not self.id


def identify_images(samples: Iterable[Sample], stores: Sequence[Store] = ()) -> list[ImageIdentity]:
    """Return the identity of each sample. `store_index` refers to `stores`, and is 0 without them."""
    return [
        ImageIdentity(
            id=sample.record.id,
            split=sample.record.split,
            pixel_digest=sample.record.get_digest(RGB),
            perceptual_hash=sample.record.perceptual_hash,
            groups=compute_group_digests(sample.record),
            file_digest=sample.record.file_digest,
            store_index=stores.index(sample.store) if stores else 0,
        )
        for sample in samples
    ]


def compute_group_digests(row: Row) -> tuple[str, ...]:
    """Digest each patient, lesion or case key of `row`."""
    return tuple(compute_value_digest(key) for key in row.group_keys)


def compute_public_id_digest(image_id: str) -> str:
    """Digest the ISIC or PAD-UFES-20 id in `image_id`, or return "" if it has none."""
    match = ISIC_ID_PATTERN.search(image_id.upper()) or PAD_ID_PATTERN.search(image_id.upper())
    return compute_value_digest("public image", match[0]) if match else ""


def compute_public_patient_digests(image_id: str) -> tuple[str, ...]:
    """Digest the patient in each PAD-UFES-20 id in `image_id`. Only the groups of a shared run have these digests."""
    return tuple(compute_value_digest("public patient", name) for name in PAD_ID_PATTERN.findall(image_id.upper()))


def get_decoded_samples(store: Store) -> list[Sample]:
    """Return every sample that has an RGB array, even if its other outputs are missing."""
    return create_samples(store, (index for index, row in enumerate(store.rows) if RGB in row.outputs))


def find_duplicate_links(images: Sequence[ImageIdentity]) -> list[Sequence[int]]:
    """Return lists of indices of `images` that match by file, pixels, public id or perceptual hash.

    A cluster of duplicates may consist of several links, which `find_connected_components` joins.
    """
    indices_by_key = defaultdict(list)
    shared_digests = {image.public_id_digest for image in images if image.public_id_digest}
    for index, image in enumerate(images):
        keys = [image.pixel_digest, image.file_digest, *ISIC_ID_PATTERN.findall(image.id.upper())]
        if shared_digests:
            keys += shared_digests & {image.public_id_digest or compute_public_id_digest(image.id)}
        for key in filter(None, keys):
            indices_by_key[key].append(index)
    hashed_indices = [index for index, image in enumerate(images) if image.perceptual_hash]
    pairs = find_similar_pairs([images[index].perceptual_hash for index in hashed_indices])
    return [*indices_by_key.values(), *((hashed_indices[first], hashed_indices[second]) for first, second in pairs)]


def find_matching_samples(samples: Sequence[Sample], references: Sequence[ImageIdentity]) -> set[Sample]:
    """Return the `samples` that are duplicates of one of `references`."""
    if not references:
        return set()
    return {samples[index] for index in find_matching_indices(identify_images(samples), references)}


def find_matching_indices(images: Sequence[ImageIdentity], references: Sequence[ImageIdentity]) -> set[int]:
    """Return the indices of the `images` that are duplicates of one of `references`."""
    if not images:
        return set()
    combined = [*images, *references]
    clusters = find_connected_components(range(len(combined)), find_duplicate_links(combined))
    return {index for cluster in clusters if max(cluster) >= len(images) for index in cluster if index < len(images)}


def find_samples_sharing_group(samples: Sequence[Sample], references: Sequence[ImageIdentity]) -> set[Sample]:
    """Return the `samples` of a patient, lesion or case to which one of `references` belongs.

    A group matches by its key, or if any of its images is a duplicate of one of `references`.
    """
    stores = {sample.store for sample in samples}
    grouped_samples = [sample for store in stores for sample in get_decoded_samples(store) if sample.record.group_keys]
    group_digests = {digest for image in references for digest in image.groups}
    for sample in find_matching_samples(grouped_samples, references):
        group_digests.update(compute_group_digests(sample.record))
    return {
        sample
        for sample in samples
        if group_digests.intersection(
            compute_group_digests(sample.record) + compute_public_patient_digests(sample.record.id)
        )
    }
