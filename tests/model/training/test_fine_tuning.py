import numpy as np
import pytest
import torch
from msgspec.structs import replace

from dermprep.model.networks.image_classifier import ImageClassifier
from dermprep.model.training.batches import Batch
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.fine_tuning import CUDA_RECIPE, ClassificationTask, compute_sample_weights
from dermprep.model.training.trainer import Trainer

IMBALANCED_TARGETS = np.eye(2, dtype=bool)[[0] * 9 + [1]]


def test_class_probability_follows_square_root_of_its_size():
    assert compute_sample_weights(IMBALANCED_TARGETS) @ IMBALANCED_TARGETS == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize("is_multiclass", [False, True])
def test_equal_logits_are_optimal_for_uninformative_images(is_multiclass):
    targets = torch.tensor(IMBALANCED_TARGETS).float()
    task = ClassificationTask(replace(CUDA_RECIPE, classes_overlap=not is_multiclass), targets.mean(dim=0))
    logits = torch.zeros(2, requires_grad=True)
    task.compute_losses(logits.expand(10, 2), Batch(None, targets))[0].backward()
    assert logits.grad.tolist() == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("is_multiclass", [False, True])
def test_training_step_reads_no_tensor_value(is_multiclass, monkeypatch):
    """Reading one fails on meta tensors, as it would in a CUDA graph."""
    device = torch.device("meta")
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *_, **__: scaler)
    recipe = replace(CUDA_RECIPE, encoder="test_vit", classes_overlap=not is_multiclass)
    task = ClassificationTask(recipe, torch.empty(3, device=device))
    trainer = Trainer(ImageClassifier(recipe.encoder, 3, 32), recipe, device, ProcessGroup(), task)
    _, *gradients = trainer.forward_backward(
        torch.empty(4, 3, 32, 32, device=device), torch.empty(4, 3, device=device), *[None] * 4
    )
    assert [tensor.shape for tensor in gradients] == [tensor.shape for tensor in trainer.trainable_parameters]


@pytest.mark.parametrize("encoder", ["test_vit", "test_convnext", "test_efficientnet"])
def test_embeddings_are_invariant_to_flips(encoder):
    images = np.random.default_rng(0).integers(256, size=(1, 3, 40, 40), dtype=np.uint8)
    _, embeddings = ImageClassifier(encoder, 3, 32).eval().predict_images(np.concatenate([images, images[..., ::-1]]))
    assert embeddings[0] == pytest.approx(embeddings[1], abs=1e-4)
