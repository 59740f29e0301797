import gc
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from cpu_cases import needs_fork
from reference import random_case
from torch.utils.data import DataLoader

from bitlinear import Hadamard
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


def test_threads_that_make_their_first_call_at_once_share_one_kernel(monkeypatch):
    from bitlinear.backends.cpu.codegen import jit

    rotation, x = Hadamard(40, 8), torch.randn(3, 40)
    expected = rotation(x)
    together, load = threading.Barrier(3), jit._load

    def load_together(kernel, isa):
        together.wait(60)
        return load(kernel, isa)

    monkeypatch.setattr(jit, "_load", load_together)
    monkeypatch.setattr(jit, "_loaded", {})
    monkeypatch.setattr(threads, "run", partial(_collect_then, threads.run))
    with ThreadPoolExecutor(3) as callers:
        assert all(torch.equal(y, expected) for y in callers.map(rotation, [x] * 3))
    assert len(jit._loaded) == 1


def _collect_then(run, *arguments):
    gc.collect()  # would free machine code that nothing owns
    run(*arguments)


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
