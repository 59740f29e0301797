"""Small checkpoints in each format, written without the package's help."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import bitlinear
from bitlinear import BitLinear
from bitlinear.cli import main

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples"
IDS = torch.tensor([[1, 17, 5, 40, 9, 33, 2, 60, 21]])


def tiny_model(kind="Llama", dtype=torch.float32, head="ForCausalLM", **changes):
    """Random everywhere: with norms of one and biases of zero, a mix-up would not show."""
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = getattr(transformers, f"{kind}Config")(**sizes | changes)
    return randomised(getattr(transformers, kind + head)._from_config(config, dtype=dtype))


@torch.no_grad()
def randomised(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(0 if name.endswith("bias") else 1, 0.2)
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model.eval()


def converted(model=None, **options):
    model = model or tiny_model()
    bitlinear.convert(model, **options)
    return model


def tiny_tokenizer(**settings):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, **settings)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def packed_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, BitLinear)}


@torch.no_grad()
def make_ternary(model, group=None):
    """Give each group of inputs, or each matrix, its own float16 scale."""
    for module in projections(model).values():
        rows, columns = module.weight.shape
        shape = (rows, columns // group) if group else (1, 1)
        scales = ((torch.rand(shape) + 0.5) / columns**0.5).half().float()
        trits = torch.randint(-1, 2, (rows, columns))
        module.weight.copy_(trits * scales.repeat_interleave(group or columns, dim=1))
    return model


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device if model.device.type != "meta" else "cpu")).logits


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_same_state(actual, expected):
    first, second = actual.state_dict(), expected.state_dict()
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert tensor.dtype == second[key].dtype and torch.equal(tensor, second[key]), key
    for name, layer in packed_layers(expected).items():
        assert repr(actual.get_submodule(name)) == repr(layer)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def command(*arguments):
    if arguments[0] == "pack" and "--device" not in arguments:
        arguments += ("--device", "cpu")
    return main([str(argument) for argument in arguments])


def write_bitnet(folder, model, **quantization):
    """transformers' BitNet format, with weights packed by transformers."""
    from transformers.integrations.bitnet import pack_weights

    model.save_pretrained(folder)
    kept = quantization.get("modules_to_not_convert") or []
    is_auto = quantization.get("linear_class") == "autobitlinear"

    def quantize(tensors):
        for name, module in projections(model).items():
            if name.endswith(tuple(kept)):
                continue
            if quantization.get("use_rms_norm"):
                norm = torch.rand(module.in_features) + 0.5
                tensors[f"{name}.rms_norm.weight"] = norm.to(model.dtype)
            if is_auto and quantization.get("quantization_mode") == "online":
                continue
            trits = torch.randint(-1, 2, module.weight.shape, dtype=torch.int8)
            scale = (torch.rand(1) + 0.5) / 8
            tensors[f"{name}.weight"] = pack_weights(trits)
            tensors[f"{name}.weight_scale"] = (scale if is_auto else 1 / scale).to(model.dtype)

    edit_tensors(folder, quantize)
    settings = {"quant_method": "bitnet", **quantization}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return folder


GGML_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "self_attn.attn_sub_norm": "attn_sub_norm",
    "mlp.ffn_sub_norm": "ffn_sub_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


def ggml_bytes(values, kind):
    """(type id, bytes). The types that gguf lacks are written index by index, as documented."""
    import gguf

    if hasattr(gguf.GGMLQuantizationType, kind) and kind != "Q1_0":
        known = gguf.GGMLQuantizationType[kind]
        return int(known), gguf.quantize(values, known).tobytes()
    if kind == "I2_S":
        codes, e = (np.sign(values).ravel() + 1).astype(np.uint8), np.arange(values.size)
        data = np.zeros(values.size // 4, np.uint8)
        shifts = (6 - 2 * (e % 128 // 32)).astype(np.uint8)
        np.bitwise_or.at(data, 32 * (e // 128) + e % 32, codes << shifts)
        return 36, data.tobytes() + np.abs(values).max().astype("<f4").tobytes() + b"\xaa" * 28
    kind, size, bits = {
        "Q2_0": (42, 64, 2),
        "Q2_0/128": (42, 128, 2),
        "PQ2_0": (142, 128, 2),
        "Q1_0": (41, 128, 1),
    }[kind]
    blocks = values.reshape(-1, size)
    codes = (np.sign(blocks) + 1).astype(np.uint8) // (3 - bits)
    data = np.zeros((len(blocks), size * bits // 8), np.uint8)
    for e in range(size):
        data[:, e * bits // 8] |= codes[:, e] << (e * bits % 8)
    scales = np.abs(blocks).max(axis=1, keepdims=True).astype("<f2").view(np.uint8)
    return kind, np.hstack([scales, data]).tobytes()


def write_gguf(path, model, architecture, kind, types=None, extra=None, change=None, metadata=None):
    """`types` gives other tensors' types, `extra` adds tensors, `change` edits the encoded ones."""
    gguf = pytest.importorskip("gguf")
    config = model.config
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for key, value in (metadata or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    encoded = {}
    for key, tensor in [*model.named_parameters(), *(extra or {}).items()]:
        name, values = key, tensor.detach().float().numpy()
        for ours, theirs in GGML_NAMES.items():
            name = name.replace(ours, theirs)
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            row = np.arange(len(values))
            head, j, p = row // head_dim, row % head_dim // 2, row % 2
            values = values[head * head_dim + p * head_dim // 2 + j]
        own_kind = (types or {}).get(name, kind if key.endswith("_proj.weight") else "F32")
        encoded[name] = [values.shape, *ggml_bytes(values, own_kind)]
    if change:
        change(encoded)
    for name, (shape, type_id, data) in encoded.items():
        writer.add_tensor(name, np.frombuffer(data, np.int8), raw_shape=shape, raw_dtype=type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def cortex_bytes(trits):
    """`[bases, out, in]` -> `[bases, out, in / 4]`, with some zeros written as 11."""
    codes = torch.where(trits == -1, 2, trits)
    codes[(trits == 0) & (torch.rand(trits.shape) < 0.3)] = 3
    return sum(codes[..., j::4] << 2 * j for j in range(4)).to(torch.uint8)


@torch.no_grad()
def write_cortex(folder, model, bases=3, layout="bases last"):
    """Sets the model's weights to those written."""
    tensors = {key: value.copy_(value.half()).half() for key, value in model.named_parameters()}
    for name, module in projections(model).items():
        trits = torch.randint(-1, 2, (bases, *module.weight.shape))
        scales = (torch.rand(bases) + 0.5) / 16
        module.weight.copy_((trits * scales.view(-1, 1, 1).double()).sum(0))
        offset_codes = sum((trits[..., j::4] + 1) << 2 * j for j in range(4)).to(torch.uint8)
        codes = {
            "bases last": cortex_bytes(trits).permute(1, 2, 0),
            "floats": cortex_bytes(trits).permute(1, 2, 0).float(),
            "one base": cortex_bytes(trits)[0],
            "flat": cortex_bytes(trits).flatten(),
            "a byte a value": trits.unflatten(2, (-1, 4)).permute(1, 2, 0, 3).to(torch.uint8),
            "4bit": offset_codes.permute(1, 2, 0),
        }[layout]
        keys = ("weight_4bit", "scales_4bit") if layout == "4bit" else ("weight_packed", "scales")
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{keys[0]}": codes.contiguous(), f"{name}.{keys[1]}": scales}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = model.config
    sizes = {
        "arch": "llama",
        "vocab_size": config.vocab_size,
        "hidden_dim": config.hidden_size,
        "num_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "intermediate_dim": config.intermediate_size,
        "rope_theta": config.rope_parameters["rope_theta"],
        "n_gpu_layers": None,
    }
    (folder / "config.json").write_text(json.dumps(sizes))
    return folder
