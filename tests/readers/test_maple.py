"""transformers has no Maple, so the reference is written out here, a token at a time."""

import pytest
import torch
import torch.nn.functional as F
from checkpoint_fixtures import IDS, command, distance, edit_json, logits
from published import (
    assert_survives_saving,
    gguf_name,
    resident_bytes,
    ternary,
    write_folder,
    write_gguf,
)

import bitlinear

CONFIG = {
    "architectures": ["MapleForCausalLM"],
    "auto_map": {"AutoConfig": "absent.Config"},
    "model_type": "maple",
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
    "partial_rotary_factor": 0.5,
    "rope_theta": 500,
    "rope_scaling": None,
    "rms_norm_eps": 1e-6,
    "nope_on_global_attention": True,
    "tie_word_embeddings": False,
}


def random_weights():
    weights = {"model.word_embeddings": torch.randn(64, 256), "lm_head": torch.randn(64, 256) / 16}
    weights["model.norm"] = torch.rand(256) + 0.5
    for index in range(2):
        block = {"mlp.gate": torch.randn(4, 256) / 16}
        block |= {f"{at}_layernorm": torch.rand(256) + 0.5 for at in ("input", "post_attention")}
        block |= {f"self_attn.{x}_norm": torch.rand(64) + 0.5 for x in "qk"}
        block |= {
            f"self_attn.{x}_proj": ternary((128 if x in "kv" else 256, 256), 256) for x in "qkvo"
        }
        for expert in range(4):
            # Large enough to reach the clamps.
            for role, size in (("gate", 8), ("up", 8), ("down", 1 / 16)):
                block[f"mlp.experts.{expert}.{role}_proj"] = size * ternary((256, 256), 256)
        weights |= {f"model.layers.{index}.{name}": weight for name, weight in block.items()}
    return {f"{name}.weight": weight.half().float() for name, weight in weights.items()}


def reference(weights):
    def weight(name):
        return weights[f"{name}.weight"].double()

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weight(name), 1e-6)

    def turned(x):
        angles = torch.arange(len(x))[:, None, None] * 500.0 ** (-torch.arange(16).double() / 16)
        pairs = torch.complex(x[..., :16], x[..., 16:32]) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag, x[..., 32:]], dim=-1)

    x = weight("model.word_embeddings")[IDS[0]]
    for index, window in enumerate((4, len(x))):
        at = f"model.layers.{index}"
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (
            F.linear(h, weight(f"{at}.self_attn.{p}_proj")).view(len(x), -1, 64) for p in "qkv"
        )
        q, k = norm(q, f"{at}.self_attn.q_norm"), norm(k, f"{at}.self_attn.k_norm")
        q, k = (turned(q), turned(k)) if index == 0 else (q, k)
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        for t in range(len(x)):
            seen = slice(max(0, t + 1 - window), t + 1)
            shares = (torch.einsum("hd,shd->hs", q[t], k[seen]) / 8).softmax(-1)
            mixed = torch.einsum("hs,shd->hd", shares, v[seen]).flatten()
            x[t] += weight(f"{at}.self_attn.o_proj") @ mixed
            h = norm(x[t], f"{at}.post_attention_layernorm")
            scores, experts = (weight(f"{at}.mlp.gate") @ h).softmax(-1).topk(2)
            for share, expert in zip(scores / scores.sum(), experts.tolist(), strict=True):
                gate, up, down = (
                    weight(f"{at}.mlp.experts.{expert}.{r}_proj") for r in ("gate", "up", "down")
                )
                x[t] += share * down @ (F.silu((gate @ h).clamp(max=7)) * (up @ h).clamp(-7, 7))
    return F.linear(norm(x, "model.norm"), weight("lm_head"))[None]


def write_maple_gguf(path, weights, kind):
    tensors = {
        gguf_name(k.replace("word_embeddings", "embed_tokens")): w for k, w in weights.items()
    }
    for index in range(2):
        for role in ("gate", "up", "down"):
            names = [f"blk.{index}.mlp.experts.{expert}.{role}_proj.weight" for expert in range(4)]
            tensors[f"blk.{index}.ffn_{role}_exps.weight"] = torch.stack([*map(tensors.pop, names)])
    metadata = {
        ".block_count": 2,
        ".context_length": 64,
        ".embedding_length": 256,
        ".feed_forward_length": 512,
        ".expert_feed_forward_length": 256,
        ".expert_count": 4,
        ".expert_used_count": 2,
        ".attention.head_count": 4,
        ".attention.head_count_kv": 2,
        ".attention.layer_norm_rms_epsilon": 1e-6,
        ".attention.sliding_window": 4,
        ".attention.sliding_window_pattern": [True, False],
        ".rope.freq_base": 500.0,
        ".rope.dimension_count": 32,
        ".swiglu_clamp_exp": [7.0, 7.0],
    }
    is_ternary = [n for n, t in tensors.items() if t.dim() == 3 or ("attn_" in n and t.dim() == 2)]
    return write_gguf(path, "maple", metadata, tensors, dict.fromkeys(is_ternary, kind))


@pytest.mark.parametrize("kind", ["floats", "TQ1_0"])
def test_maple(tmp_path, kind):
    weights, source = random_weights(), tmp_path / "source"
    if kind == "floats":
        write_folder(source, CONFIG, weights)
    else:
        write_maple_gguf(source, weights, kind)
    loaded, expected = bitlinear.load(source), reference(weights)
    assert distance(logits(loaded), expected) < 2e-5
    assert resident_bytes(loaded) < sum(weight.nbytes for weight in weights.values()) / 8
    assert_survives_saving(loaded, tmp_path / "saved")

    ids = bitlinear.generate(loaded, IDS[:, :6], max_new_tokens=5, eos_token_id=None)
    assert torch.equal(loaded(ids).logits[0, 5:-1].argmax(-1), ids[0, 6:])
    assert command("unpack", tmp_path / "saved", tmp_path / "plain") == 0
    for experts in ("eager", "batched_mm"):
        plain = type(loaded).from_pretrained(tmp_path / "plain", experts_implementation=experts)
        assert distance(logits(plain), expected) < 2e-5


def test_another_variant_is_refused_by_name(tmp_path):
    write_folder(tmp_path, CONFIG, random_weights())
    edit_json(
        tmp_path / "config.json", lambda config: config.update(nope_on_global_attention=False)
    )
    with pytest.raises(ValueError, match="nope_on_global_attention is False"):
        bitlinear.load(tmp_path)
