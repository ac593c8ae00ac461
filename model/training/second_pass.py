"""Deciding on validation whether a run that was trained on crops segments small lesions a second time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from dermprep.model.calibration import MAX_TUNING_IMAGE_COUNT, score_candidates, select_candidate
from dermprep.model.data.samples import Sample
from dermprep.model.evaluation.run_scoring import ScoringOptions, predict_store_samples
from dermprep.model.inference.segmenter import Segmenter
from dermprep.model.inference.torch_backend import EnsembleMember, TorchBackend, create_spec
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.model.runs.run import Run
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import logger


def tune_second_pass(
    run: Run, network: nn.Module, device: torch.device, groups: Sequence[Sequence[Sample]], one_pass: PostProcessing
) -> PostProcessing:
    """Return `one_pass` with a second pass, unless that is worse by a standard error on one image of each group."""
    samples = [group[0] for group in groups[:: math.ceil(len(groups) / MAX_TUNING_IMAGE_COUNT)]]
    samples.sort(key=lambda sample: str(sample.store))
    spec = create_spec([run])
    backend = TorchBackend([EnsembleMember(run.configuration, network, one_pass.flips, spec.has_box_output)], device)

    def score_images(candidate: PostProcessing) -> list[float]:
        segmenter = Segmenter(replace(spec, post_processing=candidate), backend)
        pairs = zip(samples, predict_store_samples(segmenter, [run], samples, ScoringOptions()), strict=True)
        return [
            score_candidates(result.maps, result.frame, sample.read_segmentation(), [result.post_processing])[0]
            for sample, result in pairs
        ]

    candidates = [replace(one_pass, second_pass=True), one_pass]
    try:
        return candidates[select_candidate(np.transpose([score_images(candidate) for candidate in candidates]))]
    except DermprepError as error:  # the source images, or the code of a custom channel, are not available
        logger.info(f"The run has no second pass, because it cannot be validated: {error}")
        return one_pass
