"""The caches of compiled kernels, shared by several processes and damaged."""

import os
import random
import subprocess
import sys

import pytest

# Says when it is ready and waits for the word, so that all processes compile at the same moment.
CALL_A_LAYER = """
import sys, torch
from reference import random_case

case = random_case(40, 328, device=sys.argv[1])
x = case.input(1, dtype=torch.bfloat16)
print(flush=True)
input()
case.check(x, case.layer("fused")(x))
"""


def call_a_layer(device, cache, processes=1):
    """What they wrote to stderr."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "BITLINEAR_CACHE": str(cache),
        "NUMBA_CACHE_DIR": str(cache),
    }
    command, pipe = [sys.executable, "-c", CALL_A_LAYER, str(device)], subprocess.PIPE
    running = [
        subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
        for _ in range(processes)
    ]
    for process in running:
        process.stdout.readline()
    for process in running:
        print(file=process.stdin, flush=True)
    messages = "".join(process.communicate(timeout=600)[1] for process in running)
    assert not any(process.returncode for process in running), messages
    return messages


def files_in(cache):
    return {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}


def test_processes_fill_one_cache_at_once_and_damage_is_mended(device, tmp_path):
    assert "cache" not in call_a_layer(device, tmp_path, processes=3)
    filled = files_in(tmp_path)
    assert filled and {path.suffix for path in filled} <= {".cubin", ".nbc"}

    rng = random.Random(0)
    for path, content in filled.items():
        damaged = bytearray(content)
        damaged[rng.randrange(len(damaged))] ^= 1
        path.write_bytes(damaged)
    damaged_files = files_in(tmp_path)
    assert "cache" not in call_a_layer(device, tmp_path)
    mended = files_in(tmp_path)
    assert mended.keys() == filled.keys()
    assert all(mended[path] != damaged_files[path] for path in mended)


@pytest.mark.gpu
def test_kernels_launch_when_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "cache").touch()  # unlike permissions, a file in the way also stops root
    assert "set BITLINEAR_CACHE" in call_a_layer("cuda", tmp_path / "cache")


@pytest.mark.gpu
def test_kernels_launch_from_a_cache_whose_path_is_not_ascii(tmp_path):
    assert "cache" not in call_a_layer("cuda", tmp_path / "Zoë 日本")
    assert files_in(tmp_path)
