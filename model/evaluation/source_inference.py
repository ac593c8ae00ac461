"""Predicting for a store's rows from their source files, for a second pass or for inputs that the store lacks."""

from collections.abc import Iterator, Sequence

from dermprep.model.data.samples import Sample
from dermprep.model.inference.batch import map_batches
from dermprep.model.inference.loading import limit_torch_threads
from dermprep.model.inference.prediction import Prediction
from dermprep.model.inference.segmenter import Segmenter
from dermprep.pipeline.building.extend import find_source_images
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.outputs.source_image import SourceImage, format_changed_file_error
from dermprep.pipeline.progress import Progress
from dermprep.pipeline.resources import get_thread_count


def predict_from_source(
    segmenter: Segmenter, samples: Sequence[Sample], source: StrPath | None, reason: str, progress: Progress
) -> Iterator[Prediction]:
    """Yield what `predict` gives for the image file of each of `samples`, which are of one store.

    `source` replaces the store's recorded source. `reason` says why the files are needed, for error messages.
    """
    manifest = samples[0].store.manifest
    files = find_source_images(manifest, source)
    remedy = "`second_pass=False`" if segmenter.post_processing.second_pass else "a store with the run's parameters"
    if missing_ids := [sample.record.id for sample in samples if sample.record.id not in files]:
        raise DermprepError(
            f"{reason} This needs the source images, but {source or manifest.source} lacks "
            f"{format_truncated_list(missing_ids, 3)}. Pass their `source=`, or {remedy}."
        )

    def open_sample(sample: Sample) -> SourceImage:
        file = files[sample.record.id]
        image = segmenter.preprocessor.open_image(file)
        try:
            segmenter.preprocess_source(image)
        except DermprepError as error:
            raise DermprepError(f"{sample.record.id} cannot be scored: {error}") from error
        if compute_digest(image.read_content(IMAGE_ROLE)) != sample.record.file_digest:
            raise DermprepError(format_changed_file_error(file.name))
        return image

    def predict_batch(batch: Sequence[Sample]) -> list[Prediction]:
        return segmenter.predict_sources(list(map(open_sample, batch)))

    thread_count = get_thread_count(None)
    with limit_torch_threads(segmenter, thread_count):
        yield from map_batches(predict_batch, samples, thread_count, progress)
