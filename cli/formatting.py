"""Printing tables, JSON and failures, and the results of the `prep` commands."""

import json
import math
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from dermprep.cli.console import format_as_options, print_line
from dermprep.pipeline.datasets.names import SPLITS
from dermprep.pipeline.errors import format_truncated_list

if TYPE_CHECKING:
    from dermprep.pipeline.building.execute import BuildReport
    from dermprep.pipeline.building.plan import Plan
    from dermprep.pipeline.building.status import Status
    from dermprep.pipeline.image_batch import BatchResult

MAX_PRINTED_DUPLICATE_SETS = 10

_ACCEPTED_MASKS_DESCRIPTION = "masks are accepted predictions, and inflate the score of the model that predicted them"


def print_table(rows: Iterable[Sequence[object]], left_aligned_count: int = 1) -> None:
    """Print `rows` with the first `left_aligned_count` columns aligned left, and the others right."""
    text_rows = [[str(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        padded_values = (
            text.ljust(width) if index < left_aligned_count else text.rjust(width)
            for index, (text, width) in enumerate(zip(row, widths, strict=True))
        )
        print_line("  ".join(padded_values).rstrip())


def print_json(value: Any) -> None:
    click.echo(json.dumps(_prepare_json(value), indent=2))


def print_notes(notes: Iterable[str], prefix: str = "Note") -> None:
    for note in notes:
        print_line(f"{prefix}: {note}")


def print_ignored(file_names_by_reason: Mapping[str, Sequence[str]]) -> None:
    for reason, file_names in file_names_by_reason.items():
        print_line(f"Ignored, {reason} ({len(file_names)}): {format_truncated_list(file_names, 3)}")


def print_failures(errors_by_id: Mapping[str, str]) -> None:
    for image_id, error in errors_by_id.items():
        print_line(f"Failed: {image_id}: {error}", err=True)


def exit_if_failed(errors_by_id: Mapping[str, str]) -> None:
    """Print each image's error, and exit with status 1 if there is any."""
    print_failures(errors_by_id)
    if errors_by_id:
        click.get_current_context().exit(1)


def shorten_path(path: str) -> str:
    """Return `path` relative to the working directory, if it is inside it."""
    return path.removeprefix(os.getcwd() + os.sep)


def print_batch_result(result: BatchResult, output_noun: str, hint: str = "") -> None:
    print_failures(result.failed)
    print_ignored(result.ignored)
    print_line(
        f"Wrote {len(result.written)} {output_noun} to {result.out}; {len(result.failed)} failed. {hint}".rstrip()
    )


def print_build_report(report: BuildReport) -> None:
    plan = report.plan
    store = shlex.quote(shorten_path(report.store))
    print_failures(report.failed)
    _print_source_summary(plan)
    predicted_ids = dict.fromkeys(plan.predicted_masks)
    unmasked_ids = [image_id for image_id in plan.without_mask if image_id not in predicted_ids]
    _print_ids(unmasked_ids, "images have no mask, and are not trained on or scored")
    _print_ids(list(predicted_ids), "images have only a predicted mask, and are not trained on or scored")
    _print_ids(plan.accepted_masks, _ACCEPTED_MASKS_DESCRIPTION)
    _print_ids(plan.unmatched_acceptances, "acceptances are unused, since the source lacks that image or that mask")
    _print_ids(plan.dark_masks, "masks show the lesion dark on bright")
    if any(row.has_mask for row in plan.rows):
        print_line(f"Masks: {_format_count(plan.empty_masks, 'empty')}, {_format_count(plan.full_masks, 'full')}")
    counts = f"{report.built} built, {report.skipped} skipped, {len(report.failed)} failed"
    if report.removed:
        counts += f", {report.removed} removed"
    print_line(f"{store}: {counts}; {sum(map(len, plan.ignored.values()))} files ignored.")
    if report.failed:
        readiness = "The other images are ready to use." if report.built + report.skipped else "No image is ready."
        print_line(f"Next: fix or remove the images that failed, and run this again. {readiness}")
    else:
        print_line(f"Next: {_suggest_next_command(plan, store)}")


def print_plan(plan: Plan) -> None:
    table_rows = []
    for index, entry in plan.entries.items():
        row = plan.manifest.rows[index]
        mask_names = ", ".join(mask.name for mask in entry.masks)
        table_rows.append([row.id, entry.image.name, mask_names or "-", row.split, row.label or "-", row.group or "-"])
    print_table([["id", "image", "mask", "split", "label", "group"], *table_rows], left_aligned_count=6)
    print_failures(plan.failed)
    if plan.source_spec:
        print_line(f"Layout: {plan.source_spec.layout}")
    _print_source_summary(plan)
    if pending_counts := plan.work:
        print_line("To compute: " + ", ".join(f"{name} ({count})" for name, count in pending_counts.items()))
    masked_count = sum(bool(entry.masks) for entry in plan.entries.values())
    print_line(
        f"Found {len(table_rows)} images, {masked_count} with a mask; {len(plan.to_build)} to build. "
        "Nothing was written."
    )
    if not all(row.is_split_final for row in plan.rows):
        print_line("Assigned splits may change in the build, which also finds duplicates and unreadable files.")


def print_statuses(statuses: Sequence[Status]) -> None:
    for index, status in enumerate(statuses):
        if index:
            print_line()
        _print_store_summary(status)
        _print_store_problems(status)


def _prepare_json(value: Any) -> Any:
    """Spell keyword arguments in messages as options, and replace NaN and infinity, which JSON lacks, with null."""
    if isinstance(value, dict):
        return {_prepare_json(key): _prepare_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_prepare_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return format_as_options(value) if isinstance(value, str) else value


def _print_ids(ids: Sequence[str], description: str, max_count: int = 3) -> None:
    if ids:
        print_line(f"{len(ids)} {description}: {format_truncated_list(ids, max_count)}")


def _format_count(ids: Sequence[str], adjective: str) -> str:
    return f"{len(ids)} {adjective}" + (f" ({format_truncated_list(ids, 3)})" if ids else "")


def _suggest_next_command(plan: Plan, store: str) -> str:
    from dermprep.pipeline.outputs.registry import PAPER_CHANNELS

    masked_rows = [row for row in plan.rows if row.has_mask]
    if not masked_rows:
        return f"prep preview --store {store} --out preview.png"
    if not any(row.split == "train" for row in masked_rows):
        return f"dermprep evaluate RUN --store {store} --split all"
    channel_names = [name for name, spec in plan.manifest.outputs.items() if spec.is_channel]
    if set(channel_names).issuperset(PAPER_CHANNELS):
        return f"train --store {store}"
    return f"train --store {store} --channels {','.join(channel_names)}"


def _print_source_summary(plan: Plan) -> None:
    for note in plan.notes:
        print_line(note)
    _print_ids(plan.rows_without_image, "rows have no image", max_count=5)
    _print_ids(plan.images_without_row, "images have no row", max_count=5)
    _print_ids(plan.without_group, "images have no group (patient or lesion id)")
    print_ignored(plan.ignored)
    _print_duplicates(plan.across_splits, plan.within_splits)
    if split_counts := plan.splits:
        print_line("Splits: " + ", ".join(f"{split_counts[name]} {name}" for name in SPLITS if split_counts[name]))
    if label_counts := Counter(row.label for row in plan.rows if row.label):
        labels = [f"{count} {label}" for label, count in label_counts.most_common()]
        print_line(f"Labels: {format_truncated_list(labels, 12)}")


def _print_duplicates(across_splits: list[list[str]], within_splits: list[list[str]]) -> None:
    sections = {
        "Duplicates or groups across the given splits": across_splits,
        "Duplicates within a split": within_splits,
    }
    for heading, id_sets in sections.items():
        if id_sets:
            hint = "; `prep status --json` lists all" if len(id_sets) > MAX_PRINTED_DUPLICATE_SETS else ""
            print_line(f"{heading} ({len(id_sets)}{hint}):")
        for ids in id_sets[:MAX_PRINTED_DUPLICATE_SETS]:
            print_line(f"  {format_truncated_list(ids, 6)}")


def _print_store_summary(status: Status) -> None:
    print_line(f"{shorten_path(status['store'])}: {status['bytes'] / 1e6:,.1f} MB, format {status['format_version']}")
    values = status["parameters"] | {
        "preprocess": ",".join(step["name"] for step in status["parameters"]["preprocess"]) or None,
        "mask_classes": None,  # `classes` is the option that they result from
    }
    parameters = [f"{name} {value}" for name, value in values.items() if value is not None]
    print_line(f"Parameters: {', '.join(parameters)}")
    print_line(f"Source: {shorten_path(status['source'])}")
    if status["not_compared"]:
        print_line(f"Could not compare with the source: {status['not_compared']}")
    counts = "{ready} ready, {missing} missing, {stale} stale, {failed} failed".format_map(status)
    if "damaged" in status:
        counts += f", {status['damaged']} damaged"
    print_line(f"{status['images']} images: {counts}\n")
    split_rows = [[name, split["ready"], split["masks"]] for name, split in status["splits"].items()]
    print_table([["split", "ready", "with mask"], *split_rows])
    print_line()
    output_rows = [
        [name, output["planes"] or "-", output["version"][:12], output["ready"]]
        for name, output in status["outputs"].items()
    ]
    print_table([["output", "channels", "version", "ready"], *output_rows])
    print_line()


def _print_store_problems(status: Status) -> None:
    for state, ids_by_reason in status["problems"].items():
        for reason, ids in ids_by_reason.items():
            print_line(f"{state.capitalize()} ({len(ids)}): {format_truncated_list(ids)}: {reason}")
    for name, output in status["outputs"].items():
        if errors := output["failed"]:
            first_error = next(iter(errors.values()))
            print_line(f"Failed in {name} ({len(errors)}): {format_truncated_list(errors)}: {first_error}")
    if status.get("damaged"):
        print_line(f"Damaged: {', '.join(status['damaged_ids'])}")
    _print_duplicates(status["across_splits"], status["within_splits"])
    if any(split["masks"] for split in status["splits"].values()):
        print_line("Masks: {empty_masks} empty, {full_masks} full".format_map(status))
    if status["accepted_masks"]:
        print_line(f"{status['accepted_masks']} {_ACCEPTED_MASKS_DESCRIPTION}.")
    group_counts = "{groups} patient groups. {without_group} images have no group.".format_map(status)
    print_line(group_counts if status["groups"] else "No patient groups were given.")
    if status["ready"] < status["images"] or status.get("damaged"):
        store = shlex.quote(shorten_path(status["store"]))
        print_line(f"Next: prep build --dataset {status['parameters']['dataset']} --store {store}")
