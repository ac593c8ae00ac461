"""Printing the results of training, evaluation, calibration, ablation, classification and audits."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dermprep.cli.console import print_line
from dermprep.cli.formatting import print_ignored, print_notes, print_table, shorten_path
from dermprep.model.classification import tables
from dermprep.pipeline.errors import format_truncated_list

if TYPE_CHECKING:
    from dermprep.model.ablation import ModelScores
    from dermprep.model.auditing.report import Audit
    from dermprep.model.calibration import Calibration
    from dermprep.model.classification.apply import ClassifierResult
    from dermprep.model.classification.results import Classification
    from dermprep.model.evaluation.class_metrics import ClassScores
    from dermprep.model.evaluation.comparison import Comparison
    from dermprep.model.evaluation.results import Summary
    from dermprep.model.training.session import Trained

MAX_PRINTED_WEIGHT_COUNT = 9
_SUBGROUP_METRICS = ("dice", "sensitivity", "specificity", "hd95")


def print_training(result: Trained) -> None:
    if not result.scores:  # under torchrun, only rank 0 has scores
        return
    for run, summary in zip(result.runs, result.scores, strict=True):
        settings = run.post_processing
        augmentation = "test-time augmentation" if settings.flips else "no test-time augmentation"
        print_line(
            f"{run.directory}: {summary['split']} Jaccard {summary['jaccard']:.4f} on {summary['images']} images, with "
            f"epoch {run.results.best_epoch}, threshold {settings.threshold:g}, {augmentation} and cleanup "
            f"{settings.cleanup}."
        )
        if len(summary["by_class"]) > 1:
            _print_class_scores(summary["by_class"])
    if len(jaccards := [summary["jaccard"] for summary in result.scores]) > 1:
        import statistics

        print_line(f"Over the folds: mean {statistics.mean(jaccards):.4f}, std {statistics.stdev(jaccards):.4f}.")
    print_notes(result.scores[0]["departures"], "Departs from the paper")
    print_line(f"Report: {result.scores[0]['report']}")
    recipe = result.runs[0].configuration.recipe
    network_arguments = ["--network", recipe.network] if recipe.has_custom_network else []
    for store in result.runs[0].provenance.stores:
        arguments = [str(result.folder), "--store", shorten_path(store.path), *network_arguments]
        print_line(f"Next: dermprep evaluate {shlex.join(arguments)}")


def print_evaluation(summary: Summary) -> None:
    from dermprep.model.evaluation.results import METRIC_NAMES

    print_line(f"{summary['images']} images ({summary['split']}), scored at {summary['scored_at']}\n")
    rows = [
        [
            heading,
            *_format_metrics(summary, [metric]),
            *_format_metrics(summary["standard_error"], [metric]),
            _format_interval(summary["intervals"][metric], metric),
        ]
        for metric, heading in METRIC_NAMES.items()
    ]
    print_table([["", "mean", "standard error", "95% interval"], *rows])
    print_line()
    if summary["by_class"]:
        _print_class_scores(summary["by_class"])
    subgroups = {"without overlap": summary["without_overlap"]} if "without_overlap" in summary else {}
    subgroups |= summary["by_diagnosis"] | {f"lesion {size}": means for size, means in summary["by_size"].items()}
    for column_name, means_by_value in summary["by"].items():
        subgroups |= {f"{column_name}: {value}": means for value, means in means_by_value.items()}
    rows = [
        [
            name,
            str(means["images"]),
            f"{means['jaccard']:.4f}",
            _format_interval(means["intervals"]["jaccard"], "jaccard"),
            *_format_metrics(means, _SUBGROUP_METRICS),
        ]
        for name, means in subgroups.items()
    ]
    print_table([["", "images", "Jaccard", "95% interval", *map(METRIC_NAMES.get, _SUBGROUP_METRICS)], *rows])
    print_line()
    if summary["empty"]:
        print_line(f"{summary['empty']} masks are empty. Their distance to a lesion is the image's diagonal.")
    print_notes(summary["notes"])
    print_notes(summary["departures"], "Departs from the paper")
    if "table" in summary:
        print_line(f"Table: {summary['table']}")
    if "report" in summary:
        print_line(f"Report: {summary['report']}")


def _print_class_scores(scores_by_class: Mapping[str, ClassScores]) -> None:
    rows = [
        [
            name,
            str(scores["images"]),
            _format_metric(scores["jaccard"], "jaccard"),
            _format_interval(scores["intervals"]["jaccard"], "jaccard"),
            _format_metric(scores["dice"], "dice"),
            _format_metric(scores["pooled_jaccard"], "jaccard"),
            str(scores["false_positive_images"]),
        ]
        for name, scores in scores_by_class.items()
    ]
    header = ["class", "images", "Jaccard", "95% interval", "Dice", "pooled Jaccard", "false-positive images"]
    print_table([header, *rows])
    print_line("A class's means are over the images that have it. All other scores are of the union of the classes.\n")


def print_comparison(comparison: Comparison) -> None:
    from dermprep.model.evaluation.results import METRIC_NAMES

    print_line("A: {}\nB: {}".format(*comparison["names"]))
    print_line("{images} images ({split}) in {patients} groups\n".format_map(comparison))
    differences = [(METRIC_NAMES[metric], metric, difference) for metric, difference in comparison["metrics"].items()]
    differences += [(f"Jaccard of {name}", "jaccard", value) for name, value in comparison["by_class"].items()]
    if "without_overlap" in comparison:
        differences.append(("Jaccard without overlap", "jaccard", comparison["without_overlap"]))
    rows = [
        [
            heading,
            _format_metric(difference["a"], metric),
            _format_metric(difference["b"], metric),
            _format_metric(difference["difference"], metric, "+"),
            _format_interval((difference["low"], difference["high"]), metric, sign="+"),
            f"{difference['p']:.4f}",
        ]
        for heading, metric, difference in differences
    ]
    print_table([["", "A", "B", "A - B", "95% interval", "p"], *rows])
    print_line()
    rows = [
        [image["id"], f"{image['a']:.3f}", f"{image['b']:.3f}", f"{image['difference']:+.3f}"]
        for image in comparison["most_different"]
    ]
    print_table([["largest Jaccard differences", "A", "B", "A - B"], *rows])
    print_line()
    print_notes(comparison["notes"])
    if "page" in comparison:
        print_line(f"Table: {comparison['table']}\nReport: {comparison['page']}")


def print_calibration(calibration: Calibration) -> None:
    ids = calibration["used"]
    print_line(f"Fitted to {len(ids)} masks, which later scores exclude: {format_truncated_list(ids)}.")
    print_line(
        "The mask style is {style:+g} (tight is -1, loose is +1), and the threshold is {threshold:g}.\n"
        "On {held_out} held-out masks, Jaccard goes from {before:.4f} to {after:.4f}: "
        "{gain:+.4f} (95% interval {low:+.4f} to {high:+.4f}).\n"
        "The new run is {run}.".format_map(calibration)
    )


def print_ablation_table(title: str, models: Sequence[ModelScores]) -> None:
    from dermprep.model.ablation import BASELINE, PAPER_METRICS

    rows = []
    for scores in models:
        is_baseline = scores.model == BASELINE
        difference = "" if is_baseline else "{:+.4f} ({:+.4f} to {:+.4f})".format(*scores.difference["jaccard"])
        rows.append([scores.dataset, scores.model, *_format_metrics(scores.mean, PAPER_METRICS), difference])
    if rows:
        header = [title, "model", *PAPER_METRICS, "Jaccard vs. all channels (95%)"]
        print_table([header, *rows], left_aligned_count=2)
        print_line()


def print_classification(result: Classification) -> None:
    for sentence in tables.describe_study(result):
        print_line(sentence)
    for table in [*tables.create_metric_tables(result), tables.create_confusion_table(result)]:
        print_line()
        print_table(table)
    weights = {name: weight for name, weight in result["weights"].items() if weight}
    if names := sorted(weights, key=lambda name: -abs(weights[name]))[:MAX_PRINTED_WEIGHT_COUNT]:
        print_line()
        print_table([["top features", "weight"], *([name, f"{weights[name]:+.3f}"] for name in names)])
    print_line()
    print_notes(result["notes"])
    print_line(f"Report: {result['report']}")
    print_line(
        f"The model, its held-out scores and its figures are in {result['folder']}. {tables.RESEARCH_DISCLAIMER}"
    )


def print_classifier_scores(result: ClassifierResult) -> None:
    print_ignored(result["ignored"])
    positive_note = "; the model predicts {positive} {label}" if result["label"] else ""
    print_line(f"Wrote {{images}} scores to {{table}}{positive_note}.".format_map(result))
    if result["no_call"]:
        print_line(f"{result['no_call']} images have no predicted label. The column `warning` gives the reason.")
    print_line("It was trained on {trained_on}; {seen} of the scored images were among them.".format_map(result))
    print_notes(result["notes"])
    print_line(tables.RESEARCH_DISCLAIMER)


def print_audit(result: Audit) -> None:
    pairs = result["pairs"]
    rows = [
        ["images", result["images"]],
        ["pairs that seem to show one lesion", len(pairs)],
        ["  across splits", sum(pair["crosses_splits"] for pair in pairs)],
        ["  across stores", sum(pair["crosses_stores"] for pair in pairs)],
        ["  whose labels differ", sum(pair["labels_differ"] for pair in pairs)],
        ["  not yet in one group", sum(not pair["grouped"] for pair in pairs)],
    ]
    outlier_counts = Counter(outlier["kind"] for outlier in result["suspects"])
    print_table([*rows, *([f"to review: {outlier_type}", count] for outlier_type, count in outlier_counts.items())])
    directory = Path(result["folder"])
    print_line(f"\nThe images are shown in {directory / 'audit.html'}, next to pairs.csv and suspects.csv.")
    if any(not (pair["grouped"] or pair["crosses_stores"]) for pair in pairs):
        print_line(f"To keep each pair in one split, build a new store with --pairs {directory / 'pairs.csv'}")


def _format_metric(value: float, metric: str, sign: str = "") -> str:
    decimal_count = 2 if metric in ("hd95", "assd") else 4
    return "-" if math.isnan(value) else f"{value:{sign}.{decimal_count}f}"


def _format_metrics(values: Mapping[str, Any], metrics: Iterable[str]) -> list[str]:
    return [_format_metric(values[metric], metric) for metric in metrics]


def _format_interval(bounds: Sequence[float], metric: str, sign: str = "") -> str:
    return "-" if math.isnan(bounds[0]) else " to ".join(_format_metric(bound, metric, sign) for bound in bounds)
