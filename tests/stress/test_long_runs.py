"""Many threads, many calls and too little memory."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from reference import random_case

BF16 = torch.bfloat16
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_eight_threads_on_their_own_streams_from_the_first_call(device, activations):
    case = random_case(200, 1096, 2, 128, activations, bias_dtype=BF16, device=device)
    layer, runtime = case.layer("fused"), torch.get_device_module(device)
    inputs = [case.input(rows, dtype=BF16) for rows in (1, 1, 3, 3, 16, 16, 300, 300)]
    start = threading.Barrier(len(inputs))
    runtime.synchronize()

    def work(x):
        start.wait()
        with runtime.stream(runtime.Stream()):
            return torch.stack([layer(x) for _ in range(50)])

    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(work, inputs))
    runtime.synchronize()
    for x, y in zip(inputs, results, strict=True):
        case.check(x, y[0])
        assert (y == y[0]).all()


@linux_only
def test_100_000_calls_take_no_more_memory(device):
    case = random_case(48, 256, activations="int8", bias_dtype=BF16, device=device)
    layer = case.layer("fused")
    inputs = [
        case.input(rows, dtype=BF16) for rows in (1, 2, 16, 200 if case.dense.is_cuda else 20)
    ]

    def usage_after(calls):
        for call in range(calls):
            layer(inputs[call % len(inputs)])
        torch.get_device_module(device).synchronize()
        return resident_bytes(), torch.cuda.memory_reserved() if device.type == "cuda" else 0

    before, after = usage_after(4_000), usage_after(100_000)
    assert after[0] - before[0] < 1 << 20  # ten bytes a call
    assert after[1] == before[1]
    for x in inputs:
        case.check(x, layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "bases", "activations"),
    [("fused", 1, "int8"), ("auto", 4, "float"), ("fallback", 1, "float")],
)
def test_a_layer_works_after_the_gpu_ran_out_of_memory(backend, bases, activations):
    """The limit rises step by step, so that the output fails first and then the scratch."""
    case = random_case(2048, 4096, bases, 128, activations, device="cuda")
    layer, x = case.layer(backend), case.input(8192, dtype=BF16)
    expected, failures = layer(x), 0
    total = torch.cuda.get_device_properties(0).total_memory

    def leave(spare):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)

    ballast = []
    try:
        leave(0)
        with pytest.raises(torch.OutOfMemoryError):  # fills the gaps in what torch has reserved
            for _ in range(10_000):
                ballast.append(x.new_empty(4 << 20))
        for spare in range(0, 1 << 30, 8 << 20):
            leave(spare)
            try:
                y = layer(x)
                break
            except torch.OutOfMemoryError:
                failures += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures and torch.equal(y, expected)
    case.check(x, y)


OUT_OF_MEMORY = """
import resource, sys, torch
from pathlib import Path
from reference import random_case

case = random_case(512, 2048)
layer, x = case.layer(sys.argv[1]), case.input(2048)
layer(x[:64])
_, most = resource.getrlimit(resource.RLIMIT_AS)
failures = 0
for spare in range(1 << 20, 1 << 30, 2 << 20):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, most))
    try:
        y = layer(x)
        break
    except (MemoryError, RuntimeError) as error:
        assert "allocate" in str(error), error
        failures += 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
assert failures
case.check(x, y)
"""


@linux_only
@pytest.mark.parametrize("backend", ["fused", "fallback"])
def test_a_layer_works_after_the_cpu_ran_out_of_memory(backend):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "MALLOC_MMAP_THRESHOLD_": "65536",  # or freed memory stays in the heap, within the limit
    }
    subprocess.run([sys.executable, "-c", OUT_OF_MEMORY, backend], env=environment, check=True)
