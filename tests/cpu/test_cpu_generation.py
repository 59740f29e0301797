"""Whole models on the CPU's decoder: accuracy, threads, forks and interrupts."""

import multiprocessing
import signal
import sys
import time

import pytest
import torch
from cpu_cases import needs_fork
from tiny_decoders import ARCHITECTURES, engine_logits, in_float32, model_logits, tiny_model

import bitlinear
from bitlinear.backends import cpu

pytest.importorskip("numba")
from bitlinear.backends.cpu.program import Program


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bfloat16_is_as_close_to_float32_as_transformers(architecture):
    model = tiny_model(architecture, dtype=torch.bfloat16)
    ids, lengths = torch.randint(200, (3, 90)), [70, 9, 41]
    reference = model_logits(in_float32(model), ids, lengths, 20)
    ours = engine_logits(model, cpu.decoder_ops, ids, lengths, 20, split=30)
    assert (ours - reference).norm() < (model_logits(model, ids, lengths, 20) - reference).norm()


@pytest.fixture
def generate():
    model, prompts = tiny_model("qwen3_5_text"), torch.randint(200, (2, 20))

    def call(new_tokens=12, **options):
        return bitlinear.generate(model, prompts, max_new_tokens=new_tokens, **options)

    call.model, call.prompts = model, prompts
    return call


def test_a_token_is_one_program_and_the_one_that_transformers_makes(generate, monkeypatch):
    reference = in_float32(generate.model)
    reference.fast_generate = False
    expected = reference.generate(generate.prompts, max_new_tokens=12, do_sample=False)
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self: (runs.append(self), run(self)))
    assert torch.equal(generate(), expected)
    assert runs.count(runs[-1]) == 11 and len(set(runs[-11:])) == 1


def test_logits_do_not_depend_on_the_thread_count(generate, cpu_pool):
    results = []
    for count in (1, 2, 11):
        torch.set_num_threads(count)
        results.append(engine_logits(generate.model, cpu.decoder_ops, generate.prompts, [15, 8], 4))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_threads_rest_after_a_request(generate, cpu_pool):
    generate()
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


@needs_fork
def test_a_forked_child_generates(generate, cpu_pool):
    expected = generate().tolist()

    def child():
        assert generate().tolist() == expected

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_a_request_after_ctrl_c_is_right(generate, cpu_pool):
    expected = generate()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in (0.002, 0.005, 0.02):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(100):
                    generate(900)
            assert torch.equal(generate(), expected)
    finally:
        signal.signal(signal.SIGALRM, previous)
