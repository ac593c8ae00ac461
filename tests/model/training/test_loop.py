from collections import defaultdict

import pytest
import torch
from msgspec.structs import replace
from torch.nn.modules.module import register_module_forward_pre_hook

from dermprep.model import evaluate, train
from dermprep.model.networks.unet import PretrainedUNet
from dermprep.model.recipes import get_recipe, resolve_recipe
from dermprep.model.training.loop import Stage, TrainingLoop, get_stage
from dermprep.model.training.losses import LOSSES
from dermprep.pipeline import DermprepError
from tests.helpers import read_csv, write_tiny_encoder
from tests.model.evaluation.helpers import build_clinic_store
from tests.model.training.helpers import enter_temporary_directory, read_weights, train_interrupted, train_tiny

FAST_RECIPE = resolve_recipe(get_recipe("fast"), "float32", 128, 2000)


def test_stage_sizes_increase_to_input_size():
    assert [get_stage(FAST_RECIPE, index).size for index in range(FAST_RECIPE.epochs)] == [64] * 5 + [96] * 5 + [
        128
    ] * 3


@pytest.mark.parametrize(("epoch_index", "elapsed_epochs", "expected"), [(4, 5, 1), (5, 5, 0), (12, 13, 1)])
def test_low_resolution_stage_has_separate_schedule(epoch_index, elapsed_epochs, expected):
    assert get_stage(FAST_RECIPE, epoch_index).get_schedule_fraction(elapsed_epochs) == expected


def test_last_epoch_runs_at_input_size():
    stages = [get_stage(replace(FAST_RECIPE, epochs=count), count - 1) for count in range(1, 61)]
    assert {(stage.size, stage.is_low_resolution) for stage in stages} == {(128, False)}


@pytest.mark.parametrize("change", [{"reduced_size_fraction": 0.0}, {"input_size": 96}], ids=["fine-tuning", "small"])
def test_progressive_resizing_is_disabled(change):
    recipe = replace(FAST_RECIPE, **change)
    assert get_stage(recipe, 0) == Stage(recipe.input_size, recipe.augmentation, range(13), False)


@pytest.fixture(scope="module")
def progressive_training(small_store, tmp_path_factory):
    """Five epochs of the `fast` recipe: the run, and each epoch's network input sizes by the module's mode."""
    epoch_sizes = [defaultdict(set)]

    def record_input_size(module, inputs):
        if isinstance(module, PretrainedUNet):
            epoch_sizes[-1]["train" if module.training else "eval"].add(tuple(inputs[0].shape[-2:]))

    def start_next_epoch(epoch):
        epoch_sizes.append(defaultdict(set))

    with enter_temporary_directory(tmp_path_factory), register_module_forward_pre_hook(record_input_size):
        options = {"recipe": "fast", "epochs": 5, "input_size": 128, "batch_size": 3, "device": "cpu"}
        trained = train(small_store, "run", on_epoch=start_next_epoch, **options, **write_tiny_encoder("test_convnext"))
    return trained.runs[0], epoch_sizes[:-1]  # the last entry is from scoring


@pytest.mark.parametrize(("mode", "expected"), [("train", [64, 64, 96, 128, 128]), ("eval", [64, 64, 128, 128, 128])])
def test_progressive_resizing_sets_input_size_of_each_epoch(progressive_training, mode, expected):
    assert [sizes[mode] for sizes in progressive_training[1]] == [{(size, size)} for size in expected]


def test_learning_rate_restarts_after_low_resolution_stage(progressive_training):
    rates = [epoch.learning_rate for epoch in progressive_training[0].results.history]
    assert rates[0] > rates[1] < rates[2] > rates[3] > rates[4]


def test_loss_decreases_through_progressive_resizing(progressive_training):
    history = progressive_training[0].results.history
    assert history[-1].loss < history[0].loss


def test_callback_receives_each_epoch_after_it_is_logged(small_store):
    calls = []
    train_tiny(small_store, epochs=2, on_epoch=lambda epoch: calls.append((epoch, read_csv("run/log.csv")[-1])))
    assert [epoch.epoch for epoch, _ in calls] == [1, 2]
    assert [epoch.loss for epoch, _ in calls] == pytest.approx([float(row["loss"]) for _, row in calls])


def read_losses(directory):
    return [row["loss"] for row in read_csv(f"{directory}/log.csv")]


@pytest.mark.parametrize("recipe", ["scratch", "paper"], ids=["adamw", "sgd"])
def test_resumed_run_equals_uninterrupted_run(small_store, recipe):
    options = {"recipe": recipe, "epochs": 3, "batch_size": 3}
    train_tiny(small_store, "uninterrupted", **options)
    train_interrupted(small_store, "resumed", **options)
    resumed_epochs = []
    train(small_store, "resumed", resume=True, device="cpu", on_epoch=resumed_epochs.append)
    assert [epoch.epoch for epoch in resumed_epochs] == [2, 3]
    assert read_weights("resumed") == read_weights("uninterrupted")
    assert read_losses("resumed") == read_losses("uninterrupted")


def test_interrupted_run_cannot_be_evaluated(small_store):
    train_interrupted(small_store, "run", epochs=2)
    with pytest.raises(DermprepError, match="has not finished"):
        evaluate("run", small_store)


def test_non_finite_loss_stops_training(small_store, monkeypatch):
    monkeypatch.setitem(LOSSES, "jaccard_and_cross_entropy", lambda logits, *_: logits.mean(dim=(2, 3)) * torch.nan)
    with pytest.raises(DermprepError, match="not finite in epoch 1"):
        train_tiny(small_store, epochs=3)


@pytest.mark.parametrize(
    ("validation_patients", "expected_epoch"),
    [(range(1, 21), 2), ([1], 3), ([1] * 20, 3), (range(20), 3)],
    ids=["20 patients", "one image", "20 images of one patient", "one of 20 patients is trained on"],
)
def test_best_epoch_is_kept_only_with_enough_validation_patients(
    client, monkeypatch, validation_patients, expected_epoch
):
    head_weights = []

    def record_head_weights(loop, size):
        """Report the highest validation Jaccard index in epoch 2."""
        head_weights.append(loop.trainer.network.head.weight.detach().clone())
        return (0.2, 0.9, 0.5)[len(head_weights) - 1]

    monkeypatch.setattr(TrainingLoop, "_validate_network", record_head_weights)
    rows = [(seed, "val", f"p{patient}") for seed, patient in enumerate(validation_patients, 2)]
    store = build_clinic_store("data", [(0, "train", "p0"), (1, "train", "p0"), *rows], client)
    (run,) = train_tiny(store, channels="rgb", epochs=3).runs
    assert torch.equal(run.load_network().head.weight, head_weights[expected_epoch - 1])
