"""The captured engine on a GPU, over prompts of several chunks and long answers."""

import pytest
import torch
from tiny_decoders import in_float32, make_engine, model_logits, tiny_model

import bitlinear
from bitlinear.backends.cuda.decoder.graphs import Graphs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*ruin")]

_WIDE = {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 4096}
_HYBRID = _WIDE | {
    "head_dim": 256,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "rope_type": "default"},
}
# name: (architecture, convert's arguments, config)
MODELS = {
    "qwen3.5": ("qwen3_5_text", {}, _HYBRID),
    "rotated qwen3.5": ("qwen3_5_text", {"rotate": True}, _HYBRID),
    "rotated int8 qwen3.5": ("qwen3_5_text", {"rotate": True, "activations": "int8"}, _HYBRID),
    "experts": ("qwen3_moe", {}, _WIDE | {"head_dim": 128, "moe_intermediate_size": 256}),
}


def model_of(name, device):
    architecture, packing, config = MODELS[name]
    with device:
        model = tiny_model(architecture, device, torch.bfloat16, packing, **config)
    for path, parameter in model.named_parameters():
        if path.endswith("A_log"):  # from long memories to short ones
            parameter.data.copy_(torch.linspace(-7, 1, len(parameter)))
    return model


@torch.no_grad()
def replayed_logits(model, gpu, ids, lengths, steps):
    engine = make_engine(model, gpu, len(ids))
    with engine.ops.running():
        engine.reserve(ids.shape[1])
        step = engine.stepper((False, None), 0)
        engine.prefill(ids.cpu(), torch.tensor(lengths))
        logits = [engine.logits(engine.after_prompts()).clone()]
        for _ in range(steps):
            positions = engine.sequences.positions.add_(1)
            engine.sequences.tokens.copy_(ids.gather(1, positions[:, None])[:, 0])
            logits.append(step().clone())
    return torch.stack(logits, dim=1).float()


@pytest.mark.parametrize("lengths", [[2500], [1300, 1, 130, 517]], ids=["one", "unequal"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_stay_as_close_to_float32_as_transformers(real, name, lengths):
    model, steps = model_of(name, real.device), 599
    ids = torch.randint(200, (len(lengths), max(lengths) + steps), device=real.device)
    reference = model_logits(in_float32(model), ids, lengths, steps)
    # For each sequence and each stretch of the answer, so that a drift would show.
    ours, theirs = (
        (logits - reference).view(len(ids), 4, -1).norm(dim=2)
        for logits in (
            replayed_logits(model, real.gpu, ids, lengths, steps),
            model_logits(model, ids, lengths, steps),
        )
    )
    print(f"{name}: {ours.norm() / theirs.norm():.2f}, at worst {(ours / theirs).max():.2f}")
    assert (ours < 1.5 * theirs).all()


def test_other_lengths_settings_and_batches_of_a_bucket_capture_nothing(real, monkeypatch):
    model = model_of("qwen3.5", real.device)
    bitlinear.generate(model, torch.randint(200, (4, 5)), 3, top_k=5)
    monkeypatch.delattr(Graphs, "capture")
    for shape, options in [((3, 700), {}), ((4, 33), {"repetition_penalty": 1.2, "top_k": 9})]:
        ids = bitlinear.generate(model, torch.randint(200, shape), 1100, **options)
        assert ids.shape == (shape[0], shape[1] + 1100)
