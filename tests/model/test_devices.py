"""Device logic that runs without a GPU. test_cuda.py needs one."""

import pytest
import torch

from dermprep.model import train
from dermprep.model.devices import choose_device, disable_tf32, get_free_memory, get_memory_format
from dermprep.pipeline import DermprepError

CUDA = torch.device("cuda:0")


@pytest.fixture
def unusable_gpu(monkeypatch):
    def raise_driver_error(size, device):
        raise RuntimeError("The NVIDIA driver on your system is too old\nand so on")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_driver_error)


def test_unusable_gpu_falls_back_to_cpu_with_warning(unusable_gpu, caplog):
    assert choose_device() == torch.device("cpu")
    assert "driver on your system is too old" in caplog.text


def test_unusable_gpu_is_refused_if_requested(lesion_store, unusable_gpu):
    with pytest.raises(DermprepError, match=r"too old\)\. Fix that, or pass `device='cpu'`"):
        train(lesion_store, "run", device="cuda")


def get_fp32_precisions():
    return [backend.fp32_precision for backend in (torch.backends.cudnn.conv, torch.backends.cuda.matmul)]


def test_tf32_is_disabled_only_within_context():
    original_precisions = get_fp32_precisions()
    with disable_tf32(CUDA):
        assert get_fp32_precisions() == ["ieee", "ieee"]
    assert get_fp32_precisions() == original_precisions != ["ieee", "ieee"]


def test_free_memory_includes_torch_cache(monkeypatch):
    for name, value in {"mem_get_info": (10, 100), "memory_reserved": 70, "memory_allocated": 20}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    assert get_free_memory(CUDA) == 60


@pytest.mark.parametrize(("name", "expected"), [("mps", torch.contiguous_format), ("cuda", torch.channels_last)])
def test_memory_format_depends_on_device(name, expected):
    assert get_memory_format(torch.device(name)) == expected
