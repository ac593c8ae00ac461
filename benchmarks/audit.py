"""Precision and recall of the audit's same-lesion pairs, and of CleanVision's, against HAM10000's lesion ids."""

import argparse
import tempfile
from collections import Counter
from itertools import combinations
from pathlib import Path

from dermprep.model import audit
from dermprep.pipeline import open_store

from .timing import print_row

CLEANVISION_ISSUE_TYPES = ("exact_duplicates", "near_duplicates")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.audit", description=__doc__)
    parser.add_argument("store", help="a store of HAM10000")
    parser.add_argument("images", type=Path, help="the directory of its images")
    options = parser.parse_args()
    lesion_ids = {row.id: row.group for row in open_store(options.store).rows}
    odd_lesion_ids = {image_id: lesion_id for image_id, lesion_id in lesion_ids.items() if int(lesion_id[-1]) % 2}
    print("| tool | true pairs | reported | precision | recall |\n" + "|---" * 5 + "|")
    pairs = find_audit_pairs(options.store)
    print_precision_and_recall("dermprep, all", pairs, lesion_ids)
    print_precision_and_recall("dermprep, odd ids", pairs, odd_lesion_ids)
    print_precision_and_recall("CleanVision, all", find_cleanvision_pairs(options.images), lesion_ids)


def find_audit_pairs(store):
    """The audit's search does not read the store's groups, so they are valid ground truth."""
    with tempfile.TemporaryDirectory() as output_directory:
        return {frozenset([pair["a"], pair["b"]]) for pair in audit(store, output_directory)["pairs"]}


def find_cleanvision_pairs(image_directory):
    from cleanvision import Imagelab

    lab = Imagelab(data_path=str(image_directory), verbose=False)
    lab.find_issues({issue_type: {} for issue_type in CLEANVISION_ISSUE_TYPES}, n_jobs=1, verbose=False)
    clusters = [paths for issue_type in CLEANVISION_ISSUE_TYPES for paths in lab.info[issue_type]["sets"]]
    return {frozenset(Path(path).stem for path in pair) for paths in clusters for pair in combinations(paths, 2)}


def print_precision_and_recall(name, pairs, lesion_ids):
    """Score `pairs` on the images in `lesion_ids`. A pair with only one of those counts as half a false positive."""
    true_positive_count = sum(
        pair <= lesion_ids.keys() and len({lesion_ids[image_id] for image_id in pair}) == 1 for pair in pairs
    )
    reported_count = sum(len(pair & lesion_ids.keys()) for pair in pairs) / 2
    true_pair_count = sum(count * (count - 1) // 2 for count in Counter(lesion_ids.values()).values())
    precision = true_positive_count / max(reported_count, 1)
    recall = true_positive_count / true_pair_count
    print_row(name, true_pair_count, f"{reported_count:.0f}", f"{precision:.3f}", f"{recall:.3f}")


if __name__ == "__main__":
    main()
