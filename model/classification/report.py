"""Writing the figures, the weights and the self-contained HTML report of `classify`."""

import base64
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib

from dermprep import __version__
from dermprep.model.classification import figures, tables
from dermprep.model.classification.classifier import Classifier
from dermprep.model.classification.cross_validation import ValidationResult
from dermprep.model.classification.metrics import ClassPredictions
from dermprep.model.classification.results import Classification
from dermprep.pipeline.csv_io import write_csv
from dermprep.pipeline.filesystem import write_atomically
from dermprep.pipeline.plotting import FIGURE_FORMATS, encode_figure

REPORT_FILE_NAME = "report.html"


def write_report(directory: Path, result: Classification, classifier: Classifier, validation: ValidationResult) -> None:
    """Write each figure in every format, the handcrafted features' weights and the report in `directory`."""
    cases = validation.test_cases
    predictions = {name: ClassPredictions.from_heads(item, cases) for name, item in validation.predictions.items()}
    heads = predictions[validation.feature_set]
    curves = {classifier.positive: figures.Curve(heads, 0, result)} if classifier.positive else {}
    for label, index in classifier.head_indices.items():
        if index or not classifier.positive:  # the positive class may be a single label, such as "mel"
            name = f"{label} (this label only)" if label in curves else label
            curves[name] = figures.Curve(heads, index, result["by_label"][label])
    roc_curves = curves
    if classifier.positive and len(predictions) > 1:
        roc_curves = {name: figures.Curve(item, 0, result["sets"][name]) for name, item in predictions.items()}
    class_names = heads.names[:1] if classifier.positive else heads.names
    svms = {name: head.svm for name, head in zip(class_names, classifier.model.heads, strict=False) if head.svm}

    with matplotlib.rc_context(figures.STYLE):
        figures_by_stem = {
            "roc": figures.plot_roc_curves(roc_curves),
            "confusion_matrix": figures.plot_confusion_matrix(result["confusion_matrix"], result["labels"]),
            "reliability": figures.plot_reliability_diagram(curves),
        }
        if any(any(svm.weights) for svm in svms.values()):
            figures_by_stem["weights"] = figures.plot_weights(svms)
            feature_names = next(iter(svms.values())).feature_names
            header = ["weight"] if classifier.positive else [f"weight_{label}" for label in svms]
            rows = zip(feature_names, *(svm.weights for svm in svms.values()), strict=True)
            write_csv(directory / "weights.csv", ["feature", *header], rows)
        for stem, figure in figures_by_stem.items():
            for file_format in FIGURE_FORMATS:
                path = directory / f"{stem}.{file_format}"
                write_atomically(path, encode_figure(figure, path))
                figure.set_layout_engine(None)  # the first format has computed the layout

    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    document = template.render(
        name=Path(result["folder"]).resolve().name,
        result=result,
        classifier=classifier,
        tables=tables,
        images={stem: base64.b64encode((directory / f"{stem}.svg").read_bytes()).decode() for stem in figures_by_stem},
        version=__version__,
    )
    write_atomically(directory / REPORT_FILE_NAME, document.encode())
