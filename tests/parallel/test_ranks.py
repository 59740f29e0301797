"""Starts on_each_rank.py under torchrun, with gloo on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@pytest.mark.parametrize("ranks", [2, 4])
def test_under_torchrun(ranks):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "pytest", "-xq", "--tb=short", "-p", "no:cacheprovider"),
        Path(__file__).with_name("on_each_rank.py"),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert not result.returncode, result.stdout + result.stderr
    assert result.stdout.count(" passed") == ranks
