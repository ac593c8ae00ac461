"""Device selection, and the precision, memory format and threading to use on each device type."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import logger
from dermprep.pipeline.resources import get_available_memory


def choose_device(name: str | None = None) -> torch.device:
    """Return the device `name`. None or "auto" selects CUDA if it works, then Apple's MPS, then the CPU."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available = {device_type: count for device_type, count in device_counts.items() if count}
    is_explicit = name not in (None, "auto")
    if not is_explicit:
        name = next(iter(available))
    device_type, _, index = str(name).partition(":")
    index = index or (os.environ.get("LOCAL_RANK", "0") if device_type == "cuda" else "0")
    if not index.isdigit() or int(index) >= available.get(device_type, 0):
        choices = ", ".join(key if count == 1 else f"{key}:0 to {key}:{count - 1}" for key, count in available.items())
        raise DermprepError(f"`device={name!r}` is not available. This machine has {choices}.")
    device = torch.device(device_type, int(index)) if device_type == "cuda" else torch.device(device_type)
    if error := _probe_device(device):
        if is_explicit or "LOCAL_RANK" in os.environ:
            raise DermprepError(f"The GPU {device} cannot be used ({error}). Fix that, or pass `device='cpu'`.")
        logger.warning("The GPU %s cannot be used (%s), so this runs on the CPU.", device, error)
        return torch.device("cpu")
    return device


def _probe_device(device: torch.device) -> str:
    """Run one operation on `device`, and return its error message, or "" on success.

    torch counts a GPU even if its driver is too old, torch has no kernels for it, or another job holds it.
    """
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""


def get_hardware_type(device: torch.device) -> str:
    """Return the `hardware_type` for `resolve_recipe`: "cuda", "mps", or the name of a CPU's training dtype."""
    return device.type if device.type != "cpu" else _get_dtype_name(device)


def describe_device(device: torch.device) -> str:
    """Return the device's name and training dtype, for logs and provenance."""
    dtype = _get_dtype_name(device)
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)}, {dtype})"
    return f"cpu ({torch.get_num_threads()} threads, {dtype})" if device.type == "cpu" else f"{device} ({dtype})"


def _get_dtype_name(device: torch.device) -> str:
    return str(get_training_dtype(device)).removeprefix("torch.")


def get_training_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if `device` has instructions for it. Emulating one is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return channels last, which is faster, except on MPS: many torch releases get batch norm's gradients wrong."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def to_device(network: Any, device: torch.device) -> Any:
    """Move `network` to `device` in place, in that device's memory format, and return it."""
    return network.to(device, memory_format=get_memory_format(device))


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that can be allocated on `device`, including those in torch's CUDA cache."""
    if device.type != "cuda":
        return get_available_memory()
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


@contextmanager
def configure_training(device: torch.device) -> Iterator[None]:
    """Select `device` and enable cuDNN autotuning. The settings and the RNG states are restored on exit."""
    gpu_indices = [] if device.type == "cpu" else [device.index or 0]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpu_indices, device_type="mps" if device.type == "mps" else "cuda"))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`, within `configure_training`. `torch.manual_seed` would seed the other GPUs too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return an autocast context for the training dtype of `device`."""
    dtype = get_training_dtype(device)
    if dtype == torch.float32:
        return torch.autocast("cpu", enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=False)  # a CUDA graph cannot capture the cache


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Compute in full float32. By default, CUDA convolutions round their inputs to TF32's 10-bit mantissa."""
    cudnn: Any = torch.backends.cudnn
    backends = [cudnn.conv, torch.backends.cuda.matmul] if device.type == "cuda" else []
    original_precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, original_precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def divide_cpu_threads(worker_count: int) -> Iterator[None]:
    """Divide torch's intra-op threads among `worker_count` Python threads that start within the context."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(thread_count // worker_count, 1))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
