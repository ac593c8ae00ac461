"""Time dermprep against baselines and lower bounds, and print a Markdown table."""

import argparse
from pathlib import Path

from .cases import CASE_NAMES, BenchmarkSuite
from .time_to_accuracy import DEFAULT_METHODS


def resolve_path(path):
    return Path(path).resolve()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=resolve_path, help="the directory of real data; see docs/development.md")
    parser.add_argument("--work", type=resolve_path, default="cache/benchmarks", help="inputs and outputs, about 10 GB")
    parser.add_argument("--only", nargs="+", choices=CASE_NAMES, default=CASE_NAMES, help="the cases to run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline-repeats", type=int, default=1, help="for the baselines that take minutes")
    parser.add_argument("--run", type=resolve_path, help="a run of the default recipe, for the predict case")
    parser.add_argument("--fast-run", type=resolve_path, help="a run of the fast recipe, for the predict case")
    parser.add_argument("--methods", nargs="+", default=DEFAULT_METHODS, help="see benchmarks/time_to_accuracy.py")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    suite = BenchmarkSuite(
        data_directory=options.data,
        work_directory=options.work,
        repeat_count=options.repeats,
        baseline_repeat_count=options.baseline_repeats,
        default_run=options.run,
        fast_run=options.fast_run,
        training_methods=options.methods,
    )
    print("| workload: median time, peak memory | baseline | ratio (range) |\n|---|---|---|")
    for case_name in options.only:
        getattr(suite, f"benchmark_{case_name}")()


if __name__ == "__main__":
    main()
