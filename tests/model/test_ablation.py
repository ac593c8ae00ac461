import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from dermprep.model import ablate
from dermprep.model.ablation import MODELS, compute_paired_interval, estimate_density
from dermprep.model.training.loop import TrainingLoop
from dermprep.pipeline import DermprepError
from tests.helpers import read_csv
from tests.model.evaluation.helpers import TINY_RECIPE
from tests.model.training.conftest import skip_html_report as skip_html_report
from tests.model.training.conftest import small_store as small_store
from tests.model.training.helpers import disable_html_report, enter_temporary_directory, train_tiny

# With this batch size and learning rate, one epoch gives masks that differ between the models.
ABLATION_OPTIONS = TINY_RECIPE | {"models": "rgb", "seeds": 2, "batch_size": 4, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def ablation_result(lesion_store, small_store, tmp_path_factory):
    with enter_temporary_directory(tmp_path_factory) as directory, pytest.MonkeyPatch.context() as patch:
        disable_html_report(patch)
        return ablate(lesion_store, [small_store], directory / "out", **ABLATION_OPTIONS)


def test_difference_is_relative_to_all_channels(ablation_result):
    rgb, baseline = ablation_result.table1
    assert rgb.difference["jaccard"].mean == pytest.approx(rgb.mean["jaccard"] - baseline.mean["jaccard"])


def test_interval_contains_mean_difference(ablation_result):
    difference = ablation_result.table1[0].difference["jaccard"]
    assert difference.low < difference.mean < difference.high


def test_table2_has_row_for_each_test_store_and_model(ablation_result):
    rows = read_csv(ablation_result.output_directory / "table2.csv")
    assert [(row["dataset"], row["model"]) for row in rows] == [("store", "RGB Only"), ("store", "All Channels")]


def test_latex_table_uses_booktabs(ablation_result):
    assert r"\toprule" in (ablation_result.output_directory / "table1.tex").read_text()


def test_figures_are_written(ablation_result):
    assert {path.name for path in ablation_result.output_directory.glob("*.png")} == {"figure3.png", "figure4.png"}


def test_finished_runs_are_reused(ablation_result, lesion_store, monkeypatch):
    monkeypatch.delattr(TrainingLoop, "run_epochs")
    monkeypatch.setattr("dermprep.model.ablation.encode_figure", lambda figure: b"figure")  # rendering is slow
    directory = shutil.copytree(ablation_result.output_directory, "out")
    assert ablate(lesion_store, (), directory, **ABLATION_OPTIONS).table1 == ablation_result.table1


def test_incompatible_test_store_is_refused_before_training(lesion_store, build_store, source_directory):
    build_store(size=64)
    with pytest.raises(DermprepError, match="`size=` is 64"):
        ablate(lesion_store, ["store.zarr"], "out", recipe="scratch")
    assert not Path("out").exists()


@pytest.mark.parametrize("change", [{"epochs": 2}, {"width": None}, {"recipe": "paper"}, {"learning_rate": 0.1}])
def test_existing_run_with_other_settings_is_refused(small_store, change):
    train_tiny(small_store, "out/rgb/seed-0", channels="rgb")
    with pytest.raises(DermprepError, match=f"`{next(iter(change))}=` was"):
        ablate(small_store, (), "out", models="no_sa", seeds=1, **TINY_RECIPE | change)
    assert [path.name for path in Path("out").iterdir()] == ["rgb"]


def test_default_models_match_paper():
    assert sorted(len(channels) for _, channels in MODELS.values()) == [1, 5, 5, 5, 5, 5, 6]


def test_interval_for_one_seed_is_t_interval():
    differences = np.random.default_rng(0).normal(size=(1, 30))
    expected = stats.ttest_1samp(differences[0], 0).confidence_interval()
    assert compute_paired_interval(differences, [[index] for index in range(30)])[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("seed_std", "image_std"), [(1, 0.1), (0.02, 1), (0.2, 1)])
def test_interval_has_nominal_coverage(seed_std, image_std):
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(300):
        noise = rng.normal(0, seed_std, (3, 1)) + rng.normal(0, image_std, 40) + rng.normal(0, 0.3, (3, 40))
        _, low, high = compute_paired_interval(noise, [[index] for index in range(40)])
        covered_count += low < 0 < high
    assert 0.9 < covered_count / 300 < 0.995


def test_density_integrates_to_one():
    points, density = estimate_density(np.random.default_rng(0).normal(size=2000))
    assert np.trapezoid(density, points) == pytest.approx(1, abs=0.01)
