import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_cases import needs_fork
from reference import random_case
from torch.utils.data import DataLoader

from bitlinear.backends.cpu import threads

pytest.importorskip("numba")


@pytest.fixture(params=[1, 40], ids=["streaming", "blocked"])
def call(request):
    """A layer, an input and the right output."""
    case = random_case(700, 1000, 3, 64, bias_dtype=torch.float32)
    layer, x = case.layer("fused"), case.input(request.param)
    case.check(x, layer(x))
    return layer, x, layer(x)


def test_results_do_not_depend_on_the_thread_count(call, cpu_pool, monkeypatch):
    layer, x, expected = call
    counts, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *args: (counts.append(args[-1]), run(*args)))
    for count in (1, 2, 3, 7):
        torch.set_num_threads(count)
        assert torch.equal(layer(x), expected)
        assert counts[-1] == count


def test_python_threads_can_share_a_layer(call, cpu_pool):
    layer, x, _ = call
    inputs = [x + shift for shift in range(24)]
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(layer, inputs))
    assert all(torch.equal(y, layer(x)) for x, y in zip(inputs, results, strict=True))


@needs_fork
def test_a_forked_child_can_use_several_threads(call, cpu_pool):
    layer, x, expected = call
    layer(x)  # the pool's threads now exist, and the child will not have them

    def child():
        assert threads._is_forked() or not os.access("/proc/self/stat", os.R_OK)
        assert (layer(x).numpy() == expected.numpy()).all()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@needs_fork
def test_dataloader_workers(call, cpu_pool):
    layer, x, expected = call
    layer(x)
    loader = DataLoader(
        [x, x], None, num_workers=1, collate_fn=layer, multiprocessing_context="fork", timeout=60
    )
    assert [torch.equal(y, expected) for y in loader] == [True, True]
