"""The model card of a shared run. It has only counts, settings and means: no path, id, label or store name."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from dermprep.model.evaluation.report import describe_run, read_saved_summaries
from dermprep.model.evaluation.results import LESION_FRACTION_BINS
from dermprep.model.inference.training_sets import TrainingSet
from dermprep.model.networks.encoder_spec import get_weights_url
from dermprep.model.runs.layout import PACKAGED_RUN_LOCATION
from dermprep.model.runs.run import Run

_SMALL_LESION_BIN = next(iter(LESION_FRACTION_BINS))


def render_card(originals: Sequence[Run], copies: Sequence[Run], author_text: str, uses_hub_file: bool) -> str:
    """Return the Markdown card of one run or of its folds. `copies` are the shared versions of `originals`.

    `uses_hub_file` says whether their omitted tensors are known to be those on the model hub.
    """
    run = copies[0]
    configuration = run.configuration
    images = run.read_images()
    train_counts = Counter(image.store_index for image in images.train)
    validation_counts = Counter(image.store_index for image in images.validation)
    details = describe_run(run)
    details.pop("Store")
    has_omitted_tensors = any(copy.results.omitted_encoder for copy in copies)
    template = files(__package__).joinpath("card.md.jinja").read_text("utf-8")
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        author_text=author_text.strip(),
        configuration=configuration,
        class_names=configuration.parameters.target_classes.names,
        fold_count=len(copies),
        datasets=[
            (_format_datasets([store.dataset]), train_counts[index], validation_counts[index])
            for index, store in enumerate(run.provenance.stores)
        ],
        images=images,
        is_from_packaged_run=configuration.init == PACKAGED_RUN_LOCATION,
        has_private_images=TrainingSet.from_run(run).has_private_images,
        details={heading: text for heading, text in details.items() if text and heading != "Initialized from"},
        weights_url=get_weights_url(configuration.recipe.encoder) if has_omitted_tensors else "",
        uses_hub_file=uses_hub_file,
        has_omitted_tensors=has_omitted_tensors,
        validation_jaccards=[
            epoch.validation_jaccard
            for copy in copies
            for epoch in copy.results.history
            if epoch.epoch == copy.results.best_epoch
        ],
        small_lesion_bin=_SMALL_LESION_BIN,
        evaluation_rows=list(_list_evaluation_rows(originals)),
    )


def _list_evaluation_rows(runs: Sequence[Run]) -> Iterator[list[str]]:
    """Yield the table row of each saved evaluation, except those of an ensemble with other runs."""
    for number, run in enumerate(runs, 1):
        for summary in reversed(read_saved_summaries(run)):
            paths = list(map(Path, summary["runs"]))
            if len(paths) == 1:
                yield _format_evaluation(summary, run, f", fold {number}" if len(runs) > 1 else "")
            elif paths == [paths[0].parent / fold.directory.name for fold in runs]:
                yield _format_evaluation(summary, run, ", all folds")


def _format_evaluation(summary: Mapping[str, Any], run: Run, suffix: str) -> list[str]:
    """`summary` may be from an earlier release, which saved fewer keys."""
    datasets_by_path = {store.path: store.dataset for store in run.provenance.stores}
    paths = summary["store"].split(" + ")
    datasets = summary.get("datasets") or [datasets_by_path.get(path, "") for path in paths]
    is_external = datasets_by_path.keys().isdisjoint(paths)
    low, high = summary.get("intervals", {}).get("jaccard") or (None, None)
    jaccard = f"{summary['jaccard']:.3f}" + ("" if low is None else f" ({low:.3f} to {high:.3f})")
    if "without_overlap" in summary:
        jaccard += f"; {summary['without_overlap']['jaccard']:.3f} without overlap with the training set"
    elif any(note.startswith("Overlap") for note in summary.get("notes", ())) and summary["split"] != "validation":
        jaccard += "; inflated by overlap with the training set"
    small_lesions = summary.get("by_size", {}).get(_SMALL_LESION_BIN)
    return [
        _format_datasets(datasets) + (" (not a training store)" if is_external else ""),
        summary["split"] + suffix,
        f"{summary.get('outline', 'typical')}, {summary['scored_at']}"
        + ", second pass" * summary.get("second_pass", False),
        str(summary["images"]),
        jaccard,
        f"{summary['dice']:.3f}",
        f"{small_lesions['jaccard']:.3f} (n = {small_lesions['images']})" if small_lesions else "",
    ]


def _format_datasets(names: Sequence[str]) -> str:
    return " + ".join({"folder": "custom dataset", "": "unrecorded dataset"}.get(name, name) for name in names)
