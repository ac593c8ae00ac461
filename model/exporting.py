"""`export`: write a segmentation model or a fine-tuned classifier as one ONNX file."""

import os
from collections.abc import Sequence
from pathlib import Path

from dermprep.model.classification.classifier import CLASSIFIER_FILE_NAME
from dermprep.model.classification.onnx_export import export_classifier
from dermprep.model.inference.onnx_export import export_runs
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE
from dermprep.model.networks import NetworkLike
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.provenance.outputs import check_output_file


def export(
    runs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    outline: str = DEFAULT_OUTLINE,
    flips: bool | None = None,
    second_pass: bool | None = None,
    weights: StrPath | None = None,
    network: NetworkLike = None,
    overwrite: bool = False,
) -> Path:
    """Write a run, an ensemble or a fine-tuned classifier as an ONNX file.

    `predict` and `load` accept a run's file in place of the run. For a classifier's, see :doc:`/fine-tuning`.

    A run's graph has an input for each channel, of shape (N, S, S) or (N, C, S, S), where S is the store's size. Its
    outputs ``probabilities`` and ``mask`` have shape (N, S, S), or (N, K, S, S) for K > 1 classes, and precede the
    cleanup and any second pass. The file is written only if ONNX Runtime reproduces torch's probabilities.

    Parameters
    ----------
    runs : path or sequence of paths
        A run directory, or ``"pretrained"``. Several, or a directory of folds, form an ensemble. Or the directory
        of one classifier, to which only `out` and `overwrite` apply.
    out : path
        The file to write, with the suffix ``.onnx``.
    outline : {"tight", "typical", "loose"}
        The mask style.
    flips : bool, optional
        Whether to use test-time augmentation. By default, each run's setting from validation.
    second_pass : bool, optional
        Whether to segment a small lesion again, on a crop of the original image. By default, the run's setting.
    weights : path, optional
        The encoder's safetensors file, for the packaged model or a shared run. By default it is downloaded once.
    network : callable or str, optional
        The factory of a custom network, or its ``module:function`` name.
    overwrite : bool
        Replace `out` even if `export` did not write it.

    Returns
    -------
    pathlib.Path
        The path `out`.

    Examples
    --------
    >>> export("runs/isic-default", "lesions.onnx").name
    'lesions.onnx'
    """
    if Path(out).suffix.lower() != ".onnx":
        raise DermprepError(f"`out={str(out)!r}` must end in .onnx. To export a store, use `prep export`.")
    check_output_file(out, "export", overwrite)
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    classifier_path = next((path for path in paths if Path(path, CLASSIFIER_FILE_NAME).is_file()), None)
    if classifier_path is None:
        return export_runs(runs, out, outline, flips, second_pass, weights, network, overwrite)
    if len(paths) > 1:
        raise DermprepError(f"{classifier_path} is a classifier, which cannot be in an ensemble. Export it alone.")
    options = {"flips": flips, "second_pass": second_pass, "weights": weights, "network": network}
    for name, value in {"outline": None if outline == DEFAULT_OUTLINE else outline, **options}.items():
        if value is not None:
            raise DermprepError(f"`{name}={value!r}` has no effect: {classifier_path} is a classifier.")
    return export_classifier(classifier_path, out, overwrite)
