"""`ablate`: train each channel set with several seeds, and write the tables and figures of Abhishek et al. (2020)."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict
from scipy.special import stdtrit
from sklearn.neighbors import KernelDensity

from dermprep.model.data.samples import select_scorable_samples
from dermprep.model.data.stores import DEFAULT_STORE, StoreCollection, require_same_channels
from dermprep.model.devices import choose_device
from dermprep.model.evaluation.results import OVERLAP_METRIC_NAMES, Evaluation, compute_standard_error, get_column
from dermprep.model.evaluation.run_scoring import ScoringOptions, score_split
from dermprep.model.gallery import restore_image
from dermprep.model.networks import NetworkLike
from dermprep.model.networks.registry import get_network_name, resolve_network_factory
from dermprep.model.recipes import DEFAULT_RECIPE, RECIPE_OPTIONS
from dermprep.model.runs.layout import RECORDS_FILENAME
from dermprep.model.runs.run import Run
from dermprep.model.training.options import RunPlanner, describe_change, merge_options
from dermprep.model.training.session import train
from dermprep.pipeline.csv_io import encode_csv
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_empty_directory
from dermprep.pipeline.outputs.registry import PAPER_CHANNELS, RGB, get_title, parse_channels
from dermprep.pipeline.plotting import create_figure, encode_figure, resize_bicubic, show_image
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import OutputDirectory, check_replaceable, was_written
from dermprep.pipeline.store.reader import Store, open_store

BASELINE = "All Channels"
PAPER_METRICS = ("accuracy", "dice", "jaccard", "sensitivity", "specificity")
OUTPUT_FILENAMES = ("table1.csv", "table1.tex", "table2.csv", "table2.tex", "figure3.png", "figure4.png")
EXAMPLE_IMAGE_COUNT = 6
_TRAIN_OPTIONS = ("recipe", *RECIPE_OPTIONS, "weights", "folds", "stream", "device")  # passed on to `train`
_CONFUSION_COLORS = np.array([(0, 0, 0), (230, 70, 50), (60, 130, 255), (255, 255, 255)], np.uint8)  # TN, FP, FN, TP

MODELS = {  # by key: the display name and the channels
    RGB: ("RGB Only", (RGB,)),
    "all": (BASELINE, PAPER_CHANNELS),
    **{
        f"no_{excluded}": (f"No {get_title(excluded)}", tuple(name for name in PAPER_CHANNELS if name != excluded))
        for excluded in PAPER_CHANNELS
        if excluded != RGB
    },
}


class Interval(NamedTuple):
    """A mean, and the bounds of its 95% confidence interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class ModelScores:
    """One row of a table. `seeds` and `images` are counts, and each dict is keyed by metric."""

    dataset: str
    model: str
    seeds: int
    images: int
    mean: dict[str, float]
    standard_error: dict[str, float]  # over images
    difference: dict[str, Interval]  # from the baseline

    def to_csv_row(self) -> dict[str, Any]:
        """Return the values by CSV column name."""
        row: dict[str, Any] = {"dataset": self.dataset, "model": self.model, "seeds": self.seeds, "images": self.images}
        for metric in OVERLAP_METRIC_NAMES:
            row[metric] = self.mean[metric]
            row[f"{metric}_standard_error"] = self.standard_error[metric]
            row[f"{metric}_difference"], row[f"{metric}_low"], row[f"{metric}_high"] = self.difference[metric]
        return row


@dataclass
class Ablation:
    """The result of `ablate`.

    Attributes
    ----------
    output_directory : Path
        Holds the runs, the tables as CSV and LaTeX, and the figures.
    table1, table2 : list of ModelScores
        A row for each model on the training store, and on each test store. A row has `dataset`, `model`, the counts
        `seeds` and `images`, and for each metric its `mean`, `standard_error` and `difference` from all channels.
    notes : list of str
        Caveats, such as excluded images and departures from the paper.

    Examples
    --------
    >>> ablation = ablate("cache/isic.zarr", out="runs/rgb-or-all", models="rgb", seeds=1, recipe="scratch", epochs=1)
    >>> ablation.table1[1].difference["jaccard"].mean, ablation.table2
    (0.0, [])
    """

    output_directory: Path
    table1: list[ModelScores]
    table2: list[ModelScores]
    notes: list[str]


@dataclass
class StoreResults:
    """The evaluations on one store: for each model's display name, one for each seed, all of the same images."""

    store_name: str
    evaluations: dict[str, list[Evaluation]]

    @property
    def first_evaluation(self) -> Evaluation:
        return next(iter(self.evaluations.values()))[0]

    def get_scores(self, model: str, metric: str) -> np.ndarray:
        """Return the (seeds, images) values of `metric`."""
        return np.array([get_column(evaluation.table, metric) for evaluation in self.evaluations[model]])

    def create_table(self) -> list[ModelScores]:
        """Return a row for each model."""
        samples = self.first_evaluation.samples
        indices = {sample: index for index, sample in enumerate(samples)}
        groups = StoreCollection([samples[0].store]).partition_into_groups(samples)
        group_indices = [[indices[sample] for sample in group] for group in groups]
        return [self._create_row(model, group_indices) for model in self.evaluations]

    def _create_row(self, model: str, groups: Sequence[Sequence[int]]) -> ModelScores:
        scores = {metric: self.get_scores(model, metric) for metric in OVERLAP_METRIC_NAMES}
        differences = {metric: scores[metric] - self.get_scores(BASELINE, metric) for metric in OVERLAP_METRIC_NAMES}
        return ModelScores(
            dataset=self.store_name,
            model=model,
            seeds=len(self.evaluations[model]),
            images=len(self.first_evaluation.samples),
            mean={metric: float(scores[metric].mean()) for metric in OVERLAP_METRIC_NAMES},
            standard_error={
                metric: compute_standard_error(scores[metric].mean(axis=0)) for metric in OVERLAP_METRIC_NAMES
            },
            difference={
                metric: compute_paired_interval(differences[metric], groups) for metric in OVERLAP_METRIC_NAMES
            },
        )


def ablate(
    store: StrPath = DEFAULT_STORE,
    test_stores: Sequence[StrPath] = (),
    out: StrPath | None = None,
    *,
    models: str | Sequence[str] | None = None,
    seeds: int = 3,
    split: str = "test",
    keep_patients: bool = False,
    recipe: str = DEFAULT_RECIPE,
    network: NetworkLike = None,
    encoder: str | None = None,
    width: int | None = None,
    weights: StrPath | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    input_size: int | None = None,
    folds: int | None = None,
    stream: bool | None = None,
    device: str | None = None,
    progress: Progress = SILENT,
) -> Ablation:
    """Compare sets of input channels. Finished runs in `out` are reused, and interrupted ones resumed.

    Parameters
    ----------
    store : path
        The store to train on.
    test_stores : sequence of paths
        Other stores, each scored in full.
    out : path, optional
        The default is ``runs/<store>-ablation-<recipe>``.
    models : str or sequence of str, optional
        Such as ``"rgb,no_sa,all+corrected_v"``. The default is the paper's seven. The baseline ``all`` is always added.
    seeds : int
        The number of runs of each model.
    split : str
        The split of `store` to score.
    keep_patients : bool
        Also score the images of patients who were trained on.
    recipe, network, encoder, width, weights, epochs, batch_size, learning_rate, input_size, folds, stream, device
        As for `train`.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    Ablation

    Examples
    --------
    >>> ablation = ablate("cache/isic.zarr", out="runs/rgb-or-all", models="rgb", seeds=1, recipe="scratch", epochs=1)
    >>> [row.model for row in ablation.table1]
    ['RGB Only', 'All Channels']
    """
    train_options = {name: value for name, value in locals().items() if name in _TRAIN_OPTIONS}
    if seeds < 1:
        raise DermprepError(f"`seeds={seeds}` must be 1 or more.")
    train_store = open_store(store)
    directory = Path(out or f"runs/{Path(store).stem}-ablation-{recipe}")
    selected_models = _parse_models(train_store, models)
    channels = list(dict.fromkeys(name for _, names in selected_models.values() for name in names))
    test_sets = [(train_store, split), *((open_store(path), "all") for path in test_stores)]
    for test_store, test_split in test_sets:  # fail before hours of training
        require_same_channels(channels, train_store.preprocessing, str(train_store), test_store)
        select_scorable_samples(test_store, test_split, channels)
    factory = resolve_network_factory(network)
    scoring = ScoringOptions(
        device=choose_device(device), keep_patients=keep_patients, network=factory, progress=progress
    )
    options = merge_options(train_options | {"channels": channels, "network": get_network_name(network)})
    _check_output_directory(directory)
    _check_existing_runs(directory, RunPlanner(options, StoreCollection([train_store]), scoring.device))

    paths = [str(test_store) for test_store, _ in test_sets]
    stems = [Path(path).stem for path in paths]
    store_names = stems if len(set(stems)) == len(stems) else paths
    results = [StoreResults(name, {model: [] for model, _ in selected_models.values()}) for name in store_names]
    for seed in range(seeds):
        for key, (model, names) in selected_models.items():
            run_directory = directory / key / f"seed-{seed}"
            runs = train(
                store, run_directory, channels=names, seed=seed, resume=True, progress=progress, **train_options
            ).runs
            for result, (test_store, test_split) in zip(results, test_sets, strict=True):
                result.evaluations[model].append(score_split(runs, test_store, test_split, scoring))
    return _write_outputs(directory, results, seeds)


def compute_paired_interval(differences: np.ndarray, groups: Sequence[Sequence[int]]) -> Interval:
    """Return the mean of (seeds, images) `differences`, and its 95% confidence interval.

    Seeds and `groups`, each the image indices of one patient, are crossed random effects. With one seed, only the
    groups contribute. The degrees of freedom follow Satterthwaite (1946), Biometrics Bulletin 2(6).
    """
    seed_count, image_count = differences.shape
    group_count = len(groups)
    mean = float(differences.mean())
    if group_count < 2:
        return Interval(mean, math.nan, math.nan)
    group_sums = np.stack([(differences[:, group] - mean).sum(axis=1) for group in groups], axis=1)
    residuals = group_sums * group_count / image_count
    seed_effects = residuals.mean(axis=1)
    group_effects = residuals.mean(axis=0)
    mean_squares = [seed_count * group_effects.var(ddof=1)]
    dofs = [group_count - 1]
    if seed_count > 1:
        dofs += [seed_count - 1, (seed_count - 1) * (group_count - 1)]
        interaction = ((residuals - seed_effects[:, None] - group_effects) ** 2).sum() / dofs[2]
        mean_squares += [group_count * seed_effects.var(ddof=1), -interaction]
    total = max(sum(mean_squares), *mean_squares)
    if total == 0:
        return Interval(mean, mean, mean)
    effective_dof = total**2 / sum(square * square / dof for square, dof in zip(mean_squares, dofs, strict=True))
    half_width = float(stdtrit(max(effective_dof, min(dofs)), 0.975)) * math.sqrt(total / residuals.size)
    return Interval(mean, mean - half_width, mean + half_width)


def estimate_density(values: np.ndarray, point_count: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """Return points over the range of `values`, and an Epanechnikov kernel density with Silverman's bandwidth."""
    quartiles = np.percentile(values, [25, 75])
    spread = min(values.std(), (quartiles[1] - quartiles[0]) / 1.349) or values.std()
    bandwidth = max(2.345 * spread * len(values) ** -0.2, 2e-3)
    points = np.linspace(values.min(), values.max(), point_count)
    estimator = KernelDensity(kernel="epanechnikov", bandwidth=bandwidth).fit(values[:, None])
    return points, np.exp(estimator.score_samples(points[:, None]))


def _parse_models(store: Store, models: str | Sequence[str] | None) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Return entries like those of `MODELS`, including the baseline. Channel names joined by + define a model."""
    keys = [key.strip() for key in (models.split(",") if isinstance(models, str) else models or MODELS)]
    for key in keys:
        if key not in MODELS and not set(key.split("+")) <= {"all", *store.channels}:
            raise DermprepError(f"There is no model {key!r}. Choose from {', '.join(MODELS)}, or join channels with +.")
    return {key: MODELS.get(key) or (key, parse_channels(key.split("+"))) for key in [*keys, "all"]}


def _check_output_directory(directory: Path) -> None:
    if not any(directory.glob("*/seed-*")):
        check_empty_directory(directory, "an ablation")
    if OutputDirectory(directory, "ablate").has_log:
        check_replaceable([directory / name for name in OUTPUT_FILENAMES], lambda path: was_written(path, "ablate"))


def _check_existing_runs(directory: Path, planner: RunPlanner) -> None:
    """Raise if a run in `directory` differs in anything but channels and seed. An omitted option is compared too."""
    expected = asdict(planner.finalize_recipe(planner.split_data(None))) | {"weights": planner.options.weights or ""}
    for path in sorted(directory.glob(f"*/seed-*/{RECORDS_FILENAME}")):
        configuration = Run.from_directory(path.parent).configuration
        recorded = asdict(configuration.recipe) | {"weights": configuration.weights}
        if name := next((name for name in expected if recorded[name] != expected[name]), None):
            change = describe_change("recipe" if name == "name" else name, recorded[name], expected[name])
            raise DermprepError(
                f"{directory} cannot resume with other settings: for {path.parent}, {change}. Pass the same options, "
                "or another `out=`."
            )


def _write_outputs(directory: Path, results: list[StoreResults], seed_count: int) -> Ablation:
    """The first of `results` is for the training store."""
    main_results, *other_results = results
    table1 = main_results.create_table()
    table2 = [row for result in other_results for row in result.create_table()]
    contents = {
        "figure3.png": encode_figure(_plot_densities(main_results)),
        "figure4.png": encode_figure(_plot_examples(main_results)),
    }
    for stem, rows in (("table1", table1), ("table2", table2)):
        if rows:
            contents |= {f"{stem}.csv": _encode_csv_table(rows), f"{stem}.tex": _encode_latex_table(rows)}
    _check_output_directory(directory)
    for name in OUTPUT_FILENAMES:  # a stale table 2 would appear to belong to this ablation
        (directory / name).unlink(missing_ok=True)
    output = OutputDirectory(directory, "ablate", input_digest=main_results.first_evaluation.input_digest)
    for name, content in contents.items():
        output.write_file(output.create_record(name), content)
    notes = [f"{result.store_name}: {note}" for result in results for note in result.first_evaluation.summary["notes"]]
    notes += main_results.evaluations[BASELINE][0].summary["departures"]
    if seed_count == 1:
        notes.append("With one seed, the intervals exclude the variance between training runs.")
    return Ablation(directory, table1, table2, notes)


def _encode_csv_table(rows: Sequence[ModelScores]) -> bytes:
    return encode_csv(list(rows[0].to_csv_row()), [list(row.to_csv_row().values()) for row in rows])


def _encode_latex_table(rows: Sequence[ModelScores]) -> bytes:
    """Return a table for the booktabs package."""
    header = [
        "Dataset",
        "Method",
        *(OVERLAP_METRIC_NAMES[name] for name in PAPER_METRICS),
        r"$\Delta$ Jaccard (95\% CI)",
    ]
    lines = [
        r"\begin{tabular}{ll" + "c" * (len(header) - 2) + "}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
    ]
    for row in rows:
        scores = [rf"${row.mean[name]:.4f} \pm {row.standard_error[name]:.4f}$" for name in PAPER_METRICS]
        difference = "${:+.4f}$ (${:+.4f}$, ${:+.4f}$)".format(*row.difference["jaccard"])
        names = [_escape_latex(row.dataset), _escape_latex(row.model)]
        lines.append(" & ".join([*names, *scores, "--" if row.model == BASELINE else difference]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]).encode()


def _escape_latex(text: str) -> str:
    return re.sub(r"[\\{}$&#^%~<>|\[\]]", lambda match: rf"\symbol{{{ord(match[0])}}}", text).replace("_", r"\_")


def _plot_densities(results: StoreResults) -> Any:
    """Draw the paper's figure 3: the density of each metric for each model."""
    figure = create_figure(13, 7)
    *metric_axes, legend_axes = figure.subplots(2, 3).flat
    for axes, metric in zip(metric_axes, PAPER_METRICS, strict=True):
        for model in results.evaluations:
            points, density = estimate_density(results.get_scores(model, metric).ravel())
            axes.plot(points, density, label=model, linewidth=2 if model == BASELINE else 1)
        axes.set(xlabel=OVERLAP_METRIC_NAMES[metric], ylabel="Density", ylim=(0, None))
    legend_axes.axis("off")
    legend_axes.legend(*metric_axes[0].get_legend_handles_labels(), loc="center", frameon=False)
    return figure


def _plot_examples(results: StoreResults) -> Any:
    """Draw the paper's figure 4: each model's first seed on images from high to low mean Jaccard index."""
    order = np.argsort(-np.mean([results.get_scores(model, "jaccard") for model in results.evaluations], axis=(0, 1)))
    row_count = min(EXAMPLE_IMAGE_COUNT, len(order))
    column_count = len(results.evaluations) + 2
    figure = create_figure(1.45 * column_count, 1.45 * row_count + 0.6)
    figure.supxlabel("White: true positive. Red: false positive. Blue: false negative.", fontsize=10)
    for row_index, row_axes in enumerate(figure.subplots(row_count, column_count, squeeze=False)):
        index = order[(2 * row_index + 1) * len(order) // (2 * row_count)]
        sample = results.first_evaluation.samples[index]
        size = sample.store.parameters.size
        truth = sample.read_native_mask().to_resized_array(size, size, sample.store.parameters.resample).astype(int)
        panels = {
            "Image": resize_bicubic(restore_image(sample, size), size, size),
            "Ground truth": _CONFUSION_COLORS[3 * truth],
        }
        for model, evaluations in results.evaluations.items():
            panels[model] = _CONFUSION_COLORS[2 * truth + evaluations[0].masks[index].to_resized_array(*truth.shape)]
        for axes, (title, image) in zip(row_axes, panels.items(), strict=True):
            label = sample.record.id if axes is row_axes[0] else ""
            show_image(axes, image, title if row_index == 0 else "", label, aspect=sample.record.aspect_ratio)
    return figure
