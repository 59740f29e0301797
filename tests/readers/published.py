"""Tiny models in the layouts of published ones, written without the package's help."""

import json
import re

import numpy as np
import pytest
import torch
from checkpoint_fixtures import GGML_NAMES, distance, ggml_bytes, logits, tiny_model
from safetensors.torch import save_file

import bitlinear

transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

ROPE = {"rope_type": "default", "rope_theta": 500.0}
NAMES = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.": "ssm_",
    "mlp.gate.": "ffn_gate_inp.",
    **GGML_NAMES,
}


def gguf_name(key, **names):
    for ours, theirs in (NAMES | names).items():
        key = key.replace(ours, theirs)
    return key


def ternary(shape, group):
    """Random trits with a float16 scale for each `group` inputs, or one for the matrix."""
    scales = torch.rand(*shape[:-1], shape[-1] // group) if group else torch.rand(1)
    scales = ((scales + 0.5) / shape[-1] ** 0.5).half().float()
    return torch.randint(-1, 2, shape) * scales.repeat_interleave(group or 1, dim=-1)


@torch.no_grad()
def with_ternary(model, pattern, group=128):
    """The matching matrices become ternary, and all else exact in float16. Returns their keys."""
    keys = []
    for key, parameter in model.named_parameters():
        if parameter.dim() > 1 and re.search(pattern, key):
            parameter.copy_(ternary(parameter.shape, group))
            keys.append(key)
        else:
            parameter.copy_((parameter * 512).round() / 512)
    return keys


def qwen35(key_heads=2, value_heads=4, value_dim=64, tied=False, **changes):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 256,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": value_dim,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "tie_word_embeddings": tied,
        "rope_parameters": ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    }
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**sizes | changes))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.normal_(0, 0.3 if parameter.dim() != 2 else parameter.shape[-1] ** -0.5)
            parameter += key.endswith("linear_attn.norm.weight")
    return model.eval()


def wide(kind, **changes):
    return tiny_model(kind, **{"hidden_size": 256, "intermediate_size": 512} | changes)


def weights_of(model):
    return {key: parameter.detach().clone() for key, parameter in model.named_parameters()}


def random_signs(model):
    widths = sorted({p.shape[1] for p in model.parameters() if p.dim() == 2})
    return {width: torch.randint(0, 2, (width,)) * 2 - 1 for width in widths}


@torch.no_grad()
def unrotate(model, keys, block, signs):
    """Make `model` the plain twin of one whose weights under `keys` are in the rotated basis."""
    entries = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
    hadamard = torch.tensor(entries, dtype=torch.float64) / block**0.5
    for key in keys:
        weight = model.get_parameter(key)
        width = weight.shape[1]
        rotation = torch.block_diag(*[hadamard] * (width // block)) * (signs[width] if signs else 1)
        weight.copy_(weight.double() @ rotation)


def common_metadata(config):
    return {
        ".block_count": config.num_hidden_layers,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".feed_forward_length": config.intermediate_size,
        ".attention.head_count": config.num_attention_heads,
        ".attention.head_count_kv": config.num_key_value_heads,
        ".attention.key_length": getattr(config, "head_dim", None) or 64,
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".rope.freq_base": config.rope_parameters.get("rope_theta", 1e4),
    }


def ptq1_0(values):
    """Written index by index, as documented."""
    blocks = values.reshape(-1, 128)
    numbers = np.zeros((len(blocks), 26), np.int64)
    for e in range(128):
        if e < 80:
            byte, digit = e % 16, e // 16
        elif e < 120:
            byte, digit = 16 + (e - 80) % 8, (e - 80) // 8
        else:
            byte, digit = 24 + e % 2, (e - 120) // 2
        numbers[:, byte] += (np.sign(blocks[:, e]).astype(np.int64) + 1) * 3 ** (4 - digit)
    scales = np.abs(blocks).max(axis=1, keepdims=True).astype("<f2").view(np.uint8)
    return 143, np.hstack([(-(-numbers * 256 // 243)).astype(np.uint8), scales]).tobytes()


def write_gguf(path, architecture, metadata, tensors, types=None):
    """Keys that start with a dot are the architecture's; None leaves one out. Untyped is F32."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is not None:
            key = architecture + key if key[0] == "." else key
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor.contiguous().numpy(), (types or {}).get(name, "F32")
        type_id, data = ptq1_0(values) if kind == "PTQ1_0" else ggml_bytes(values, kind)
        data = np.frombuffer(data, np.int8)
        writer.add_tensor(name, data, raw_shape=values.shape, raw_dtype=type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def qwen35_parts(model, keys, kind, block=None, signed=True):
    """Metadata, tensors and types. `model` changes to match; with a `block`, `keys` are rotated."""
    config = model.config
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    # Value head g * ratio + j is stored at j * key_heads + g.
    order = [
        g * (heads // key_heads) + j for j in range(heads // key_heads) for g in range(key_heads)
    ]

    def tiled(tensor):
        return tensor.unflatten(0, (heads, -1))[order].flatten(0, 1)

    tensors, start = {}, 2 * key_heads * config.linear_key_head_dim
    for key, tensor in weights_of(model).items():
        if key.endswith("norm.weight") and "linear_attn" not in key:
            tensor = tensor + 1
        elif "in_proj_qkv" in key or "conv1d" in key:
            tensor = torch.cat([tensor[:start], tiled(tensor[start:])]).flatten(1)
        elif "A_log" in key:
            tensor = -tiled(tensor).exp()
        elif "in_proj" in key or "dt_bias" in key:
            tensor = tiled(tensor)
        elif "out_proj" in key and not (block and key in keys):
            # Its scales belong to runs of the file's columns, so it is the model that changes.
            columns = tiled(torch.arange(tensor.shape[1]))
            model.get_parameter(key).data[:, columns] = tensor
        tensors[gguf_name(key, ffn_norm="post_attention_norm")] = tensor
    metadata = common_metadata(config) | {
        ".rope.dimension_count": 16,
        ".rope.dimension_sections": [3, 3, 2, 0],
        ".ssm.conv_kernel": 4,
        ".ssm.state_size": config.linear_key_head_dim,
        ".ssm.group_count": key_heads,
        ".ssm.time_step_rank": heads,
        ".ssm.inner_size": heads * config.linear_value_head_dim,
        ".full_attention_interval": 2,
    }
    names = [gguf_name(key) for key in keys]
    if block:
        signs = random_signs(model) if signed else {}
        unrotate(model, keys, block, signs)
        inverse = [name for name in names if name == "token_embd.weight"]
        tied = config.tie_word_embeddings and bool(inverse)
        rotation = {
            "version": 1 + tied,
            "tied_output": tied or None,
            "block_size": block,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit" if signed else "identity",
            "sign_widths": list(signs) or None,
            "sign_values": [sign for row in signs.values() for sign in row.tolist()] or None,
            "weight_names": [name for name in names if name not in inverse],
            "inverse_weight_names": inverse or None,
            "gdn_v_grouped": True,
        }
        metadata |= {f"prism.hadamard.{key}": value for key, value in rotation.items()}
    return metadata, tensors, dict.fromkeys(names, kind)


def write_folder(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    save_file({key: t.contiguous() for key, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_opens_as(source, model, output=logits, **options):
    loaded = bitlinear.load(source, dtype=torch.float32, **options)
    assert distance(output(loaded).cpu(), output(model)) < 2e-5
    return loaded


def assert_survives_saving(loaded, folder, output=logits):
    bitlinear.save(loaded, folder)
    for again in (bitlinear.load(folder), type(loaded).from_pretrained(folder)):
        assert torch.equal(output(again), output(loaded))
        assert resident_bytes(again) <= resident_bytes(loaded) * 1.02


def resident_bytes(model):
    storages = [tensor.untyped_storage() for tensor in model.state_dict().values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
