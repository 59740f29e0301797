"""A real vLLM against our own forward pass. `scripts/test_vllm.sh` runs these."""

import contextlib
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import bitlinear
from bitlinear.cli import main

vllm = pytest.importorskip("vllm")

from checkpoint_fixtures import write_bitnet  # noqa: E402
from served_models import CASES, bytes_held, float_model, layer_outputs, packed_model  # noqa: E402
from servers import client_of, free_port  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*ruin")

PROMPT = torch.randint(3, 300, (40,), generator=torch.Generator().manual_seed(0)).tolist()
NEW_TOKENS = 4
EXACT_CASES = [case for case in CASES if case not in ("int8 activations", "delta net")]


@contextlib.contextmanager
def engine(folder, ranks=1, **options):
    from vllm.distributed import cleanup_dist_env_and_memory

    settings = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 27}
    llm = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=4,
        tensor_parallel_size=ranks,
        **settings | options,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()


@torch.no_grad()
def largest_difference(llm, model, **options):
    """In log-probability, over the prompt and some decoded tokens."""
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False, **options)
    ids = torch.tensor([*PROMPT, *result.outputs[0].token_ids])
    entries = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    got = [entry[token].logprob for entry, token in zip(entries, ids[1:].tolist(), strict=True)]
    wanted = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return float((torch.tensor(got) - wanted).abs().max())


def saved(case, folder):
    bitlinear.save(packed_model(case), folder)
    return bitlinear.load(folder)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", EXACT_CASES)
def test_log_probabilities_are_ours(case, ranks, tmp_path):
    model = saved(case, tmp_path)
    with engine(tmp_path, ranks) as llm:
        assert largest_difference(llm, model) < 1e-4


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_delta_net(ranks, tmp_path):
    """vLLM's CPU kernel for it takes only bfloat16."""
    pytest.importorskip("torchvision", reason="vLLM's Qwen3.5 imports it")
    model = saved("delta net", tmp_path)
    with engine(tmp_path, ranks, dtype="bfloat16") as llm:
        assert largest_difference(llm, model) < 0.1


def test_compiled(tmp_path):
    model = saved("rotated", tmp_path)
    with engine(tmp_path, enforce_eager=False) as llm:
        assert largest_difference(llm, model) < 1e-4


def test_weights_stay_packed_and_tied(tmp_path):
    saved("rotated", tmp_path)
    with engine(tmp_path) as llm:
        (held,) = llm.apply_model(bytes_held)
    assert held < 1.05 * (tmp_path / "model.safetensors").stat().st_size


def assert_layers_match(llm, model):
    """For int8 activations, where a last bit in the input can flip a rounding."""
    parts = {
        "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "self_attn.o_proj": ["self_attn.o_proj"],
        "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.down_proj": ["mlp.down_proj"],
    }
    ours = {k: [*map(model.model.layers[0].get_submodule, names)] for k, names in parts.items()}
    inputs = {name: torch.randn(5, layers[0].in_features) for name, layers in ours.items()}
    for x in inputs.values():
        x[:, 0] *= 20  # each rank's own largest value is then far from the row's
    for outputs in llm.apply_model(partial(layer_outputs, inputs=inputs)):
        for name, layers in ours.items():
            wanted = torch.cat([layer(inputs[name]) for layer in layers], dim=-1)
            assert (torch.tensor(outputs[name]) - wanted).abs().max() < 1e-4, name


@pytest.mark.parametrize("ranks", [1, 2])
def test_int8_activations(ranks, tmp_path):
    model = saved("int8 activations", tmp_path)
    with engine(tmp_path, ranks) as llm:
        assert_layers_match(llm, model)
        assert largest_difference(llm, model) < 0.1


@pytest.mark.parametrize(("model_type", "ranks"), [("llama", 1), ("llama", 2), ("bitnet", 1)])
def test_transformers_bitnet_form(model_type, ranks, tmp_path):
    write_bitnet(tmp_path, float_model(model_type))
    model = bitlinear.load(tmp_path, dtype=torch.float32)
    with engine(tmp_path, ranks) as llm:
        if model_type == "llama":
            assert_layers_match(llm, model)
        assert largest_difference(llm, model) < 0.1


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_adapter(ranks, tmp_path):
    from vllm.lora.request import LoRARequest

    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(saved("rotated", tmp_path / "base"), config)
    tuned.save_pretrained(tmp_path / "adapter")
    request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    with engine(tmp_path / "base", ranks, enable_lora=True, max_lora_rank=8) as llm:
        assert largest_difference(llm, tuned, lora_request=request) < 1e-4
        assert largest_difference(llm, tuned) > 0.1


def test_another_architecture_is_refused(tmp_path):
    model = float_model("gpt_neox", head_dim=None)
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path)
    with pytest.raises(ValueError, match="GPTNeoXForCausalLM"), engine(tmp_path):
        pass


def test_a_float_model_is_left_alone(tmp_path):
    model = float_model("llama")
    model.save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        assert largest_difference(llm, model) < 1e-4


def test_registering_imports_nothing_heavy():
    program = (
        "import sys, vllm.plugins; before = {*sys.modules}; vllm.plugins.load_general_plugins();"
        "print(*{*sys.modules} - before)"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    added = set(run.stdout.split())
    assert "bitlinear.integrations.vllm.config" in added
    assert not added & {"numba", "cupy", "bitlinear.integrations.vllm.loader"}


@pytest.mark.hub
def test_the_server_streams_to_many_clients(tmp_path):
    assert main(["pack", "HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "packed")]) == 0
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path / "packed"]
    command += f"--host 127.0.0.1 --port {port} --served-model-name packed --enforce-eager".split()
    command += f"--dtype float32 --max-model-len 256 --kv-cache-memory-bytes {1 << 29}".split()

    def ask(_):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(
            model="packed", messages=messages, max_tokens=12, temperature=0, stream=True
        )
        return [chunk.choices[0].delta.content or "" for chunk in stream]

    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with client_of(command, port, env=environment) as client, ThreadPoolExecutor(16) as pool:
        answers = [*pool.map(ask, range(16))]
    assert all(len(pieces) > 2 and "Paris" in "".join(pieces) for pieces in answers)
