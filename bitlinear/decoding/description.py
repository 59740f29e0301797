"""One description for the decoders of the Llama family, read off a transformers model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from bitlinear.backends.cuda.products import ALIGNMENT
from bitlinear.layer import BitLinear
from bitlinear.packing import FLOAT_DTYPES

# A look-alike may compute something else, so only these classes of transformers itself count.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "BitNet")
_PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
# The others change their angles as the sequence grows. "dynamic" does so only past the limit.
_FIXED_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")

# enum Gate in kernels/decoder/math.cuh, by the class of the activation.
NO_GATE = 0
_GATES = {"SiLU": 1, "SiLUActivation": 1, "ReLUSquaredActivation": 2}


class Unsupported(Exception):
    """Why the fast path cannot serve a model or a request."""


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float


class Block(NamedTuple):
    input_norm: Norm
    query_key_value: tuple[nn.Module, ...]
    head_norms: tuple[Norm, Norm] | None  # of the queries and of the keys
    attention_norm: Norm | None
    output: nn.Module
    mlp_norm: Norm
    gate_up: tuple[nn.Module, ...]
    gate: int
    inner_norm: Norm | None
    down: nn.Module


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    scaling: float


class Decoder(NamedTuple):
    embedding: nn.Module
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: nn.Module
    rotary: nn.Module
    heads: Heads
    dtype: torch.dtype
    device: torch.device
    # Differs once anything that a captured graph has baked in has changed.
    fingerprint: tuple[object, ...]


def describe(model: Any, length: int) -> Decoder:
    """The decoder, if the fast path computes the same as `model` on `length` positions."""
    family = type(model).__name__.removesuffix("ForCausalLM")
    if family not in _FAMILIES:
        raise Unsupported(f"{type(model).__name__} is not one of {', '.join(_FAMILIES)}")
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        _check_module(name or "the model", module, family)
    if not any(isinstance(module, BitLinear) for module in modules.values()):
        raise Unsupported("the model has no BitLinear layers")

    body, config = model.model, model.config
    attention = body.layers[0].self_attn
    heads = Heads(
        config.num_attention_heads,
        config.num_key_value_heads,
        attention.head_dim,
        attention.scaling,
    )
    _check_config(config, body.rotary_emb, heads, length)
    weight = body.embed_tokens.weight
    if weight.dtype not in FLOAT_DTYPES:
        raise Unsupported(f"the model is in {weight.dtype}")
    return Decoder(
        body.embed_tokens,
        tuple(map(_block, body.layers[: config.num_hidden_layers])),
        _norm(body.norm),
        model.lm_head,
        body.rotary_emb,
        heads,
        weight.dtype,
        weight.device,
        (heads, *_fingerprint(modules, weight.dtype, weight.device)),
    )


def _check_module(name: str, module: nn.Module, family: str) -> None:
    kind = type(module)
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    # transformers leaves hooks of its own behind once it has been asked for hidden states.
    foreign = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    if foreign or "forward" in vars(module):
        raise Unsupported(f"{name} has hooks, such as those of offloading")
    if name.endswith("act_fn"):
        known = kind.__name__ in _GATES
    elif name.endswith(("_proj", "lm_head")):
        known = kind in (BitLinear, nn.Linear)
    elif kind.__module__.startswith("transformers."):
        known = kind.__name__.removeprefix(family) in _PARTS
    else:
        known = kind in (nn.Embedding, nn.ModuleList) or ".input_transform" in name
    if not known:
        raise Unsupported(f"{name} is a {kind.__module__}.{kind.__name__}")
    if isinstance(module, BitLinear) and module.backend == "fallback":
        raise Unsupported(f'{name} has backend="fallback"')
    if module.training and getattr(module, "attention_dropout", None):
        raise Unsupported("the model is in training mode, with dropout")


def _check_config(config: Any, rotary: Any, heads: Heads, length: int) -> None:
    if rotary.rope_type not in _FIXED_ROPE_TYPES or length > config.max_position_embeddings:
        raise Unsupported(f"rope type {rotary.rope_type!r} changes with the length")
    if 2 * len(rotary.inv_freq) != heads.size:
        raise Unsupported("the rotary embedding covers only part of a head")
    if heads.size % 16 or heads.size > 256:
        raise Unsupported(f"the head size {heads.size} is not a multiple of 16 up to 256")
    if config.hidden_size % 2 or config.intermediate_size % 2:
        raise Unsupported("the model has an odd width")
    if not getattr(config, "is_causal", True):
        raise Unsupported("the attention is not causal")
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and length > window:
        raise Unsupported(f"the request is longer than the sliding window of {window} tokens")


def _block(layer: Any) -> Block:
    attention, mlp = layer.self_attn, layer.mlp

    def optional_norm(owner: nn.Module, name: str) -> Norm | None:
        return _norm(owner._modules[name]) if name in owner._modules else None

    query_norm, key_norm = optional_norm(attention, "q_norm"), optional_norm(attention, "k_norm")
    return Block(
        _norm(layer.input_layernorm),
        (attention.q_proj, attention.k_proj, attention.v_proj),
        (query_norm, key_norm) if query_norm and key_norm else None,
        optional_norm(attention, "attn_sub_norm"),
        attention.o_proj,
        _norm(layer.post_attention_layernorm),
        (mlp.gate_proj, mlp.up_proj),
        _GATES[type(mlp.act_fn).__name__],
        optional_norm(mlp, "ffn_sub_norm"),
        mlp.down_proj,
    )


def _norm(module: Any) -> Norm:
    if not hasattr(module, "variance_epsilon"):
        raise Unsupported(f"a {type(module).__name__} stands in for an RMS norm")
    return Norm(module.weight, module.variance_epsilon)


def _fingerprint(
    modules: dict[str, nn.Module], dtype: torch.dtype, device: torch.device
) -> Iterator[object]:
    """Kernels get raw addresses, so this also checks each tensor that they will read."""
    for name, module in modules.items():
        settings = vars(module)
        yield type(module), settings.get("_settings"), settings.get("variance_epsilon")
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None:
                continue
            if tensor.device != device:
                raise Unsupported(f"the model is spread over {device} and {tensor.device}")
            if tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous():
                raise Unsupported(f"{name}.{key} is a view that is not aligned or not contiguous")
            if key == "weight" and tensor.dtype != dtype and ".input_transform" not in name:
                raise Unsupported(f"{name} is in {tensor.dtype}, and the embedding in {dtype}")
            yield tensor.data_ptr(), tensor.dtype, tensor.shape
