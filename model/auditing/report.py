"""`audit`: run the duplicate and outlier searches, and write their results as CSV files and an HTML page."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from dermprep.model.auditing.duplicates import (
    MAX_COMPLETE_CLUSTER_SIZE,
    IndexPair,
    Pair,
    describe_pairs,
    drop_redundant_pairs,
    find_duplicate_pairs,
    project_fingerprints,
    score_neighbor_pairs,
    select_representatives,
)
from dermprep.model.auditing.fingerprints import FingerprintReader, load_fingerprints
from dermprep.model.auditing.outliers import (
    BLANK_ISSUE,
    LABEL_ISSUE,
    MASK_ISSUE,
    Finding,
    Suspect,
    compare_samples,
    compute_outlier_scores,
    inspect_samples,
)
from dermprep.model.data.samples import Sample
from dermprep.model.data.stores import StoreCollection
from dermprep.model.embeddings.outputs import Embedder
from dermprep.model.gallery import Card, Section, create_thumbnail, render_gallery
from dermprep.model.networks.encoder_spec import SMALL_ENCODER, EncoderSpec
from dermprep.pipeline.building.plan import ComputeOptions, DaskClient
from dermprep.pipeline.csv_io import encode_csv
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_output_directory
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import check_replaceable, was_written, write_output
from dermprep.pipeline.resources import get_thread_count

PAIRS_NAME = "pairs.csv"
SUSPECTS_NAME = "suspects.csv"
PAGE_NAME = "audit.html"
MAX_CARDS_PER_SECTION = 1000
MAX_CARDS_PER_CLUSTER = 10  # in each section, so that a large cluster does not displace the other pairs
THUMBNAIL_SIZE = 224
_COMMAND = "audit"
_PAIR_SECTIONS: dict[str, Callable[[Pair], bool]] = {
    "Across splits": lambda pair: pair["crosses_splits"],
    "Across stores": lambda pair: pair["crosses_stores"],
    "Labels differ": lambda pair: pair["labels_differ"],
    "Other pairs": lambda pair: not (pair["crosses_splits"] or pair["crosses_stores"] or pair["labels_differ"]),
}


class Audit(TypedDict):
    """The dictionary that `audit` returns and ``dermprep audit --json`` prints.

    Attributes
    ----------
    stores : list of str
        The locations of the audited stores.
    images : int
        The number of audited images.
    pairs : list of dict
        The rows of ``pairs.csv``, the highest score first. Each has the ids ``a`` and ``b``, their ``score``, the flags
        ``crosses_splits``, ``crosses_stores``, ``labels_differ`` and ``grouped``, each image's split, label and store
        (``split_a``, ``split_b`` and so on), and ``cluster`` and ``cluster_size``.
    suspects : list of dict
        The rows of ``suspects.csv``, with ``id``, ``kind``, ``reason``, ``split``, ``label`` and ``store``.
    folder : str
        The output directory.

    Examples
    --------
    >>> sorted(audit("cache/isic.zarr", "audits/isic"))
    ['folder', 'images', 'pairs', 'stores', 'suspects']
    """

    stores: list[str]
    images: int
    pairs: list[Pair]
    suspects: list[Suspect]
    folder: str


def audit(
    stores: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    least_score: float = 0.18,
    encoder: str | None = None,
    weights: StrPath | None = None,
    device: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: DaskClient | None = None,
    progress: Progress = SILENT,
) -> Audit:
    """Find near-duplicate images, and implausible images, masks and labels. No store is changed.

    Each image's embedding is cached in the user's cache directory, so a later audit embeds only new or changed images.

    Parameters
    ----------
    stores
        The path or fsspec URL of one store, or of several to search together.
    out
        The directory for ``pairs.csv``, ``suspects.csv`` and ``audit.html``.
    least_score
        The minimum score of a reported pair, above 0 and up to 1. A lower value finds more true and false pairs.
    encoder
        The name of a timm model. Defaults to ConvNeXt-Atto, for which the default `least_score` was chosen.
    weights
        The encoder's ``.safetensors`` file. By default timm's weights are downloaded.
    device
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. Defaults to the fastest available.
    workers, scheduler, client, progress
        Where to embed the images, and where to report progress. See `dermprep.pipeline.build`.

    Returns
    -------
    Audit

    Examples
    --------
    >>> result = audit(["cache/isic.zarr", "cache/waterloo.zarr"], "audits/both")
    >>> all(pair["score"] <= 1 for pair in result["pairs"]), result["images"] > 0
    (True, True)
    """
    if not 0 < least_score <= 1:
        raise DermprepError(f"`least_score={least_score:g}` must be between 0 and 1.")
    dataset = StoreCollection.from_paths(stores)
    directory = Path(out)
    check_output_directory(out)
    paths = [directory / name for name in (PAIRS_NAME, SUSPECTS_NAME, PAGE_NAME)]
    check_replaceable(paths, lambda path: was_written(path, _COMMAND))
    samples = dataset.select_samples("all", (), masked=False)
    if not samples:
        raise DermprepError(f"No image in {dataset} is ready. Run `prep build`.")
    dataset.warn_of_failures(())

    options = ComputeOptions(workers, scheduler, client, progress)
    embedder = Embedder(EncoderSpec.from_name(encoder or SMALL_ENCODER, weights), device)
    pairs, findings = _find_issues(samples, load_fingerprints(samples, embedder, options), least_score, options)

    suspects = [finding.to_suspect(samples) for finding in findings]
    _write_table(directory / PAIRS_NAME, list(Pair.__annotations__), list(pairs.values()))
    _write_table(directory / SUSPECTS_NAME, list(Suspect.__annotations__), suspects)
    write_output(directory / PAGE_NAME, _render_page(samples, pairs, findings), _COMMAND)
    return Audit(
        stores=[str(store) for store in dataset.members],
        images=len(samples),
        pairs=list(pairs.values()),
        suspects=suspects,
        folder=str(directory),
    )


def _find_issues(
    samples: Sequence[Sample], read_fingerprints: FingerprintReader, min_score: float, options: ComputeOptions
) -> tuple[dict[IndexPair, Pair], list[Finding]]:
    """Return the near-duplicate pairs among `samples`, without blank images, and the other findings."""
    duplicate_pairs = find_duplicate_pairs(samples, range(len(samples)))
    is_representative = select_representatives(samples, duplicate_pairs)
    outlier_scores = compute_outlier_scores(read_fingerprints, is_representative)
    findings = list(inspect_samples(samples, outlier_scores, is_representative, options.progress))
    blank = {finding.sample_index for finding in findings if finding.issue_type == BLANK_ISSUE}
    if blank:  # dropping their pairs afterwards could disconnect a cluster
        duplicate_pairs = find_duplicate_pairs(samples, [index for index in range(len(samples)) if index not in blank])
    vectors = project_fingerprints(read_fingerprints, len(samples))
    scores = score_neighbor_pairs(vectors, min_score, get_thread_count(options.workers))
    scores |= dict.fromkeys(duplicate_pairs, 1.0)
    scores = drop_redundant_pairs(samples, {pair: score for pair, score in scores.items() if blank.isdisjoint(pair)})
    findings += compare_samples(samples, vectors, scores)
    findings.sort(key=lambda finding: (finding.issue_type, finding.sample_index))
    return describe_pairs(samples, scores), findings


def _write_table(path: Path, header: list[str], rows: Sequence[Mapping[str, object]]) -> None:
    records = ([_format_value(row[name]) for name in header] for row in rows)
    write_output(path, encode_csv(header, records), _COMMAND)


def _format_value(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value


def _render_page(samples: Sequence[Sample], pairs: Mapping[IndexPair, Pair], findings: Sequence[Finding]) -> bytes:
    store_names = {store: Path(str(store)).name for store in dict.fromkeys(sample.store for sample in samples)}

    def describe_sample(sample: Sample) -> str:
        store_name = store_names[sample.store] if len(store_names) > 1 else ""
        return ", ".join(filter(None, [store_name, sample.record.split, sample.record.label]))

    def create_pair_card(indices: IndexPair) -> Card:
        pair = pairs[indices]
        first, second = (samples[index] for index in indices)
        thumbnails = [create_thumbnail(first, size=THUMBNAIL_SIZE), create_thumbnail(second, size=THUMBNAIL_SIZE)]
        lines = [
            f"{describe_sample(first)} | {describe_sample(second)}",
            f"Score {pair['score']:.2f}{'; in one group already' if pair['grouped'] else ''}",
        ]
        if pair["cluster_size"] > 2:
            lines.append(f"Cluster {pair['cluster']}, of {pair['cluster_size']} images")
        return Card(thumbnails, f"{pair['a']} and {pair['b']}", lines)

    def create_finding_card(finding: Finding) -> Card:
        sample = samples[finding.sample_index]
        mask = sample.read_native_mask() if finding.issue_type == MASK_ISSUE else None
        lines = [describe_sample(sample), f"{finding.issue_type.capitalize()}: {finding.reason}"]
        return Card([create_thumbnail(sample, mask, size=THUMBNAIL_SIZE)], sample.record.id, lines)

    finding_sections = {
        "Images": [finding for finding in findings if finding.issue_type not in (MASK_ISSUE, LABEL_ISSUE)],
        "Masks": [finding for finding in findings if finding.issue_type == MASK_ISSUE],
        "Labels": [finding for finding in findings if finding.issue_type == LABEL_ISSUE],
    }
    sections = [
        Section(title, list(map(create_pair_card, _select_pairs(pairs, predicate)[:MAX_CARDS_PER_SECTION])))
        for title, predicate in _PAIR_SECTIONS.items()
    ]
    sections += [
        Section(title, list(map(create_finding_card, selected[:MAX_CARDS_PER_SECTION])))
        for title, selected in finding_sections.items()
    ]
    notes = [
        f"{len(samples)} images of {', '.join(store_names.values())}: {len(pairs)} pairs seem to show one lesion, and "
        f"there are {len(findings)} other findings. They are model predictions, and need your review."
    ]
    if any(len(section.cards) == MAX_CARDS_PER_SECTION for section in sections):
        notes.append(f"A section shows at most {MAX_CARDS_PER_SECTION} items. The CSV files list all of them.")
    if any(pair["cluster_size"] > MAX_COMPLETE_CLUSTER_SIZE for pair in pairs.values()):
        notes.append(
            f"Of a cluster of over {MAX_COMPLETE_CLUSTER_SIZE} images, a section shows the {MAX_CARDS_PER_CLUSTER} "
            "pairs with the lowest scores. pairs.csv connects all its images."
        )
    return render_gallery("Audit", notes, sections)


def _select_pairs(pairs: Mapping[IndexPair, Pair], predicate: Callable[[Pair], bool]) -> list[IndexPair]:
    """Return the `pairs` that satisfy `predicate`, in order. A large cluster contributes only its lowest scores."""
    card_counts = Counter[int]()
    selected = []
    for indices, pair in reversed(list(pairs.items())):
        if predicate(pair):
            card_counts[pair["cluster"]] += 1
            is_small_cluster = pair["cluster_size"] <= MAX_COMPLETE_CLUSTER_SIZE
            if is_small_cluster or card_counts[pair["cluster"]] <= MAX_CARDS_PER_CLUSTER:
                selected.append(indices)
    return selected[::-1]
