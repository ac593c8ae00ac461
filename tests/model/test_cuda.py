"""Training on a real GPU. benchmarks/gpu.py runs this file."""

import pytest
import torch
from msgspec.structs import replace

from dermprep.model import StoreLoader, apply_classifier, classify, evaluate, train
from dermprep.model.data.samples import create_samples
from dermprep.model.networks.registry import create_network
from dermprep.model.recipes import get_recipe
from dermprep.model.runs.run import Run
from dermprep.model.training.augmentation import AUGMENTATIONS, Augmenter
from dermprep.model.training.batches import Batch, create_mask_source
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.trainer import GRAPH_WARMUP_STEP_COUNT, CudaGraphStep, Trainer
from dermprep.pipeline import open_store
from tests.helpers import read_csv, write_tiny_encoder
from tests.model.classification.helpers import build_tinted_store

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_cuda_run_scores_equally_on_cpu(lesion_store, stream):
    trained = train(lesion_store, "run", recipe="scratch", epochs=20, batch_size=8, stream=stream)
    on_gpu, on_cpu = (evaluate("run", lesion_store, device=name).summary["jaccard"] for name in ("cuda", "cpu"))
    assert trained.runs[0].provenance.device.startswith("cuda")
    assert on_gpu > 0.7
    assert on_gpu == pytest.approx(on_cpu, abs=0.005)


def test_training_step_does_not_synchronize(lesion_store, trained_run):
    run = Run.from_directory(trained_run)
    source = create_mask_source(create_samples(open_store(lesion_store), range(32)), run.configuration, CUDA, False)
    trainer = Trainer(run.load_network(), run.configuration.recipe, CUDA, ProcessGroup())
    augmenter = Augmenter(AUGMENTATIONS["strong"], run.configuration.scaling, CUDA)
    generator = torch.Generator(CUDA)
    try:
        for step, batch in enumerate(source.iterate_batches(torch.arange(32).split(8) * 3)):
            augmented = augmenter.transform_batch(batch, augmenter.sample_parameters(8, generator), 32)
            loss = trainer.train_step(augmented, 0.5)
            if step >= GRAPH_WARMUP_STEP_COUNT:  # graph capture synchronizes once
                torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert source.cache.inputs.is_cuda
    assert loss.isfinite()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("channels", ["all", "rgb"])
def test_loader_serves_same_batches_as_on_cpu(lesion_store, channels, stream):
    options = {"channels": channels, "shuffle": True, "stream": stream}
    on_gpu, on_cpu = (list(StoreLoader(lesion_store, device=name, **options)) for name in ("cuda", "cpu"))
    assert all(tensor.is_cuda for batch in on_gpu for tensor in batch)
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


def compute_step_losses(encoder, use_graph):
    """Return the losses of 24 seeded steps that alternate between two batch sizes."""
    torch.manual_seed(0)
    recipe = replace(get_recipe("default"), encoder=encoder)
    trainer = Trainer(create_network(recipe, ["rgb"] * 3), recipe, CUDA, ProcessGroup())
    assert isinstance(trainer.forward_backward, CudaGraphStep)
    if not use_graph:
        trainer.forward_backward = trainer.forward_backward.function
    losses = []
    for step in range(24):
        inputs = torch.randn(4 + step % 2, 3, 8, 8).repeat_interleave(8, 2).repeat_interleave(8, 3)
        batch = Batch(inputs, (inputs[:, :1] > 0).float(), torch.arange(len(inputs)) % 3)
        losses.append(trainer.train_step(batch.map_tensors(torch.Tensor.cuda), 0.1).item())
    return losses


@pytest.mark.parametrize("encoder", ["test_vit", "test_convnext"])
def test_graph_steps_match_eager_steps(encoder):
    losses = compute_step_losses(encoder, use_graph=True)
    assert losses == pytest.approx(compute_step_losses(encoder, use_graph=False), abs=0.03)
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("multiclass", [False, True])
@pytest.mark.parametrize("encoder", ["test_vit", "test_convnext"])
def test_classifier_fine_tuned_on_cuda_scores_equally_on_cpu(client, encoder, multiclass):
    store = build_tinted_store(client)
    options = {"epochs": 20, "batch_size": 8, "input_size": 32, "learning_rate": 0.01, **write_tiny_encoder(encoder)}
    result = classify(store, "model", fine_tune=True, multiclass=multiclass, split="test", device="cuda", **options)
    assert result["balanced_accuracy"] > 0.8
    for name in ("cuda", "cpu"):
        apply_classifier("model", f"{name}.csv", store=store, device=name)
    on_gpu, on_cpu = ([float(x["probability_nv"] or 0) for x in read_csv(f"{name}.csv")] for name in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.002)
