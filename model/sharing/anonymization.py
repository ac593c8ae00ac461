"""Reducing the record of a run's images to what can be published, while still matching those images in a store.

A digest of a short id or group key is reversed by guessing, and a perceptual hash is a thumbnail of 16 x 16 pixels. So
a private image keeps only the digests of its file and its pixels, which cannot be computed without the image.
"""

from collections.abc import Iterable, Sequence

from dermprep.model.data.leakage import (
    ISIC_ID_PATTERN,
    ImageIdentity,
    compute_public_id_digest,
    compute_public_patient_digests,
)

PAD_DATASET = "pad-ufes-20"
ISIC_DATASET_PREFIXES = ("isic", "ham10000")


def anonymize_images(images: Iterable[ImageIdentity], datasets: Sequence[str] = ()) -> list[ImageIdentity]:
    """Return `images` without their ids, in an order that does not depend on the ids.

    `datasets` has the dataset name for each `ImageIdentity.store_index`. Without it, every image counts as private.
    """
    anonymized = (_anonymize_image(image, datasets[image.store_index] if datasets else "") for image in images)
    return sorted(anonymized, key=lambda image: image.pixel_digest)


def _anonymize_image(image: ImageIdentity, dataset: str) -> ImageIdentity:
    if image.is_anonymized:
        return image
    # An ISIC id is an accession number wherever it occurs. A clinic's own ids may look like those of PAD-UFES-20.
    has_isic_id = bool(ISIC_ID_PATTERN.search(image.id.upper()))
    public_id_digest = compute_public_id_digest(image.id) if has_isic_id or dataset == PAD_DATASET else ""
    is_public = bool(public_id_digest) and dataset.startswith((*ISIC_DATASET_PREFIXES, PAD_DATASET))
    # The group keys of PAD-UFES-20 are plain numbers, which would match the patients and lesions of other sites.
    groups = image.groups if has_isic_id else compute_public_patient_digests(image.id)
    return ImageIdentity(
        id="",
        split=image.split,
        pixel_digest=image.pixel_digest,
        perceptual_hash=image.perceptual_hash if is_public else "",
        groups=groups if is_public else (),
        file_digest=image.file_digest,
        store_index=image.store_index,
        public_id_digest=public_id_digest,
    )
