"""The `demo` command: build, train and evaluate on synthetic lesions."""

from pathlib import Path

from dermprep.model.evaluation.results import Evaluation
from dermprep.model.evaluation.scoring import evaluate
from dermprep.model.training.session import train
from dermprep.pipeline.building.execute import build
from dermprep.pipeline.figures import write_preview
from dermprep.pipeline.filesystem import StrPath, check_empty_directory
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.provenance.outputs import OutputDirectory

STORE_SIZE_PIXELS = 64


def run_demo(out: StrPath = "demo", images: int = 300, epochs: int = 10, progress: Progress = SILENT) -> Evaluation:
    """Generate `images` lesions, train on them for `epochs` epochs, and return the evaluation on the test split.

    The directory `out` receives ``data``, ``lesions.zarr``, ``preview.png`` and ``run``.
    """
    path = Path(out)
    directory = OutputDirectory(out, "demo")
    if not directory.history:
        check_empty_directory(out, "from an earlier demo")
        directory.append_record(directory.create_record())
    logger.info("Generating %d lesions in %s.", images, path / "data")
    source = write_lesions(path / "data", images)
    store = build("folder", source, path / "lesions.zarr", size=STORE_SIZE_PIXELS, progress=progress).store
    write_preview(store, path / "preview.png", overwrite=True)
    run = train(store, path / "run", recipe="scratch", epochs=epochs, overwrite=True, progress=progress).folder
    return evaluate(run, store, progress=progress)
