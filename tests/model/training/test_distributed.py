import os
import subprocess
import sys
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
from torch import distributed

from dermprep.model.networks.unet import UNet
from dermprep.model.training.distributed import ProcessGroup, join_process_group
from tests.helpers import find_free_port, read_csv
from tests.model.evaluation.helpers import TINY_RECIPE
from tests.model.training.helpers import format_options

CUDA = torch.device("cuda:0")


def test_batch_normalization_is_synchronized_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.nn.parallel, "DistributedDataParallel", lambda network: network)
    network = ProcessGroup(0, 2).wrap_network(UNet(1, 1), CUDA)
    assert {type(layer) for layer in network.modules() if hasattr(layer, "running_mean")} == {torch.nn.SyncBatchNorm}


@pytest.fixture
def init_arguments(monkeypatch):
    """Records the arguments of `init_process_group`, and starts one Gloo process that reports a world size of 2."""
    arguments = {}
    init_process_group = distributed.init_process_group

    def init_gloo_group(backend, timeout):
        arguments.update(backend=backend, timeout=timeout)
        init_process_group("gloo", timeout=timeout, store=distributed.HashStore(), rank=0, world_size=1)

    monkeypatch.setattr(distributed, "init_process_group", init_gloo_group)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    return arguments


def test_cuda_group_uses_nccl_with_long_timeout(init_arguments):
    with join_process_group(CUDA):
        assert init_arguments == {"backend": "nccl", "timeout": timedelta(hours=12)}


@pytest.mark.usefixtures("init_arguments")
def test_group_is_destroyed_after_barrier(monkeypatch):
    barrier = Mock(wraps=distributed.barrier)
    monkeypatch.setattr(distributed, "barrier", barrier)
    with join_process_group(CUDA):
        barrier.assert_not_called()
    barrier.assert_called_once()
    assert not distributed.is_initialized()


def test_two_torchrun_processes_train_one_run(lesion_store):
    launcher_options = {"nproc-per-node": 2, "master-addr": "127.0.0.1", "master-port": find_free_port()}
    train_options = TINY_RECIPE | {"store": lesion_store, "epochs": 3}
    launcher = [sys.executable, "-m", "torch.distributed.run", *format_options(launcher_options)]
    command = [*launcher, "-m", "dermprep.cli.train", *format_options(train_options)]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("in 2 processes") == 1
    assert os.listdir("runs") == ["a-scratch"]
    losses = [float(row["loss"]) for row in read_csv("runs/a-scratch/log.csv")]
    assert losses[2] < losses[0]
