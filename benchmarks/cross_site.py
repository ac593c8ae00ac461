"""Cross-site generalization: IoU by mask style and after calibration, and the poor masks that confidence flags."""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from dermprep.model import Prediction, Segmenter, keep_freed_memory, load
from dermprep.model.calibration import create_calibration_candidates, score_candidates, select_candidate
from dermprep.model.data.samples import Sample, select_scorable_samples
from dermprep.model.evaluation.results import JACCARD_THRESHOLD
from dermprep.model.evaluation.run_scoring import ScoringOptions, predict_store_samples
from dermprep.model.inference.loading import select_encoder_weights
from dermprep.model.runs.postprocessing import OUTLINE_STYLES
from dermprep.model.statistics import get_group_ids
from dermprep.pipeline import open_store
from dermprep.pipeline.hashing import compute_value_digest

from .timing import print_row

CALIBRATION_DRAW_COUNT = 20
CALIBRATION_MASK_COUNT = 10
HAM10000_IMAGE_COUNT = 600


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.cross_site", description=__doc__)
    parser.add_argument("runs", nargs="+", help="runs, or pretrained, that were trained on none of the scored images")
    parser.add_argument("--stores", nargs="+", required=True)
    parser.add_argument("--weights", help="the encoder's file, for offline use of a shared run")
    options = parser.parse_args()
    keep_freed_memory()
    sites = [select_test_samples(path) for path in options.stores]
    print_row("run", "mask style", "mean", *(Path(path).stem for path in options.stores))
    print("|---" * (len(sites) + 3) + "|")
    for run in options.runs:
        segmenter = load(run, weights=select_encoder_weights(run, options.weights))
        mean_ious, flagged_counts = zip(*(evaluate_site(segmenter, samples) for samples in sites), strict=True)
        for style_name in mean_ious[0]:
            values = [site_ious[style_name] for site_ious in mean_ious]
            print_row(run, style_name, *(f"{value:.4f}" for value in (np.mean(values), *values)))
        print_row(run, "poor masks among the 20% least confident", "", *flagged_counts)


def select_test_samples(path) -> list[Sample]:
    """Return ISIC 2017's test split, a subset of the HAM10000 lesions with odd ids, or all of any other store."""
    store = open_store(path)
    dataset = store.parameters.dataset
    samples = select_scorable_samples(store, "test" if dataset == "isic2017" else "all")
    if dataset != "ham10000":
        return samples
    digests = {sample: compute_value_digest(sample.record.id) for sample in samples if int(sample.record.group[-1]) % 2}
    return sorted(digests, key=digests.get)[:HAM10000_IMAGE_COUNT]


def evaluate_site(segmenter: Segmenter, samples: list[Sample]):
    """Return the mean IoU by mask style, and how many of the poor masks are among the 20% least confident."""
    predictions = list(predict_store_samples(segmenter, segmenter.runs, samples, ScoringOptions()))
    true_masks = [sample.read_segmentation() for sample in samples]

    @cache
    def compute_ious(post_processing):
        pairs = zip(predictions, true_masks, strict=True)
        return np.array(
            [
                score_candidates(prediction.maps, prediction.frame, true_mask, [post_processing])[0]
                for prediction, true_mask in pairs
            ]
        )

    default = segmenter.post_processing
    ious = {
        style_name: compute_ious(default if style is None else replace(default, style=style))
        for style_name, style in OUTLINE_STYLES.items()
    }
    is_poor = ious["typical"] < JACCARD_THRESHOLD
    least_confident = np.argsort([prediction.confidence for prediction in predictions])[: len(samples) // 5]
    mean_ious = {style_name: values.mean() for style_name, values in ious.items()}
    mean_ious["calibrated"] = compute_calibrated_iou(segmenter, samples, predictions, compute_ious)
    return mean_ious, f"{np.count_nonzero(is_poor[least_confident])} of {is_poor.sum()}"


def compute_calibrated_iou(segmenter: Segmenter, samples: list[Sample], predictions: list[Prediction], compute_ious):
    """Calibrate on random draws of a few masks, score each on the other patients' images, and return the mean."""
    choices = create_calibration_candidates(segmenter.post_processing, segmenter.spec.has_styles)
    group_ids = get_group_ids(samples)
    mean_ious = []
    for seed in range(CALIBRATION_DRAW_COUNT):
        indices = np.random.default_rng(seed).permutation(len(samples))[:CALIBRATION_MASK_COUNT]
        iou_table = [
            score_candidates(
                predictions[index].maps,
                predictions[index].frame,
                samples[index].read_segmentation(native=False),
                choices,
            )
            for index in indices
        ]
        ious = compute_ious(choices[select_candidate(np.array(iou_table))])
        mean_ious.append(ious[~np.isin(group_ids, group_ids[indices])].mean())
    return np.mean(mean_ious)


if __name__ == "__main__":
    main()
