"""Bind a row of `architectures.py` to a model's tensors, in the records that backends take."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from bitlinear.architectures import ARCHITECTURES, DELTA_NET, Architecture, Half
from bitlinear.backends.decoder import (
    Attention,
    DeltaNet,
    Embedding,
    Experts,
    Gate,
    Linear,
    Norm,
    Rope,
    Rotation,
    Unsupported,
)
from bitlinear.decoding import inspection
from bitlinear.embedding import BitEmbedding
from bitlinear.experts import BitExperts
from bitlinear.grouped import GroupedLinear
from bitlinear.layer import BitLinear, Int8Linear
from bitlinear.packing import FLOAT_DTYPES
from bitlinear.transforms import Hadamard, InputRMSNorm

_GATES: dict[str, Gate] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLUSquaredActivation": "relu2",
}
_ALIGNMENT = 16  # bytes that kernels load at once


class Mlp(NamedTuple):
    gate_up: tuple[Linear, ...]
    gate: Gate
    inner_norm: Norm | None
    down: Linear


class Block(NamedTuple):
    mixer_norm: Norm
    inputs: tuple[Linear, ...]
    mixer: Attention | DeltaNet
    inner_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    mlp: Mlp | Experts


class Decoder(NamedTuple):
    embedding: Embedding
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Linear
    dtype: torch.dtype
    device: torch.device

    def stages(self) -> list[tuple[Linear, ...]]:
        """A step's layers in their order, those with one input together."""
        stages = []
        for block in self.blocks:
            mlp = block.mlp
            stages += [block.inputs, (block.output,)]
            stages += [mlp.gate_up, (mlp.down,)] if isinstance(mlp, Mlp) else [(mlp.router,)]
        return [*stages, (self.head,)]


def describe(model: Any) -> Decoder:
    """The decoder, if it computes the same as `model` on lengths that `check_length` allows."""
    architecture = ARCHITECTURES.get(model.config.model_type)
    if architecture is None:
        raise Unsupported(f"{type(model).__name__} has no fused decoder")
    return _Binder(model, architecture).decoder()


def check_length(model: Any, positions: int) -> None:
    config = inspection.text_config(model)
    inspection.check_ropes(_body(model).rotary_emb, positions)
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and positions > window:
        raise Unsupported(f"the request is longer than the sliding window of {window} tokens")


def _body(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model)


class _Binder:
    """Each module passes `_expect`, since a look-alike may compute something else."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        self.model, self.architecture = model, architecture
        self.config = inspection.text_config(model)
        self.names = {module: name for name, module in model.named_modules()}
        self.rotations: list[Rotation] = []
        self._expect(model, "ForCausalLM", "ForConditionalGeneration")
        self._expect(model.model, "Model", "TextModel")
        self.body = self._expect(_body(model), "Model", "TextModel")
        table = self.body.embed_tokens.weight
        self.dtype, self.device = table.dtype, table.device
        rotary = self._expect(self.body.rotary_emb, "RotaryEmbedding", "TextRotaryEmbedding")
        self.rope = Rope(2 * len(rotary.inv_freq), partial(_rope_table, rotary))

    def decoder(self) -> Decoder:
        config, body = self.config, self.body
        if self.dtype not in FLOAT_DTYPES:
            raise Unsupported(f"the model is in {self.dtype}")
        if config.hidden_size % 2 or getattr(config, "intermediate_size", 0) % 2:
            raise Unsupported("the model has an odd width")
        if not getattr(config, "is_causal", True):
            raise Unsupported("the attention is not causal")
        scaled = self.architecture.scaled
        return Decoder(
            self._embedding(body.embed_tokens, body.embedding_multiplier if scaled else 1.0),
            tuple(map(self._block, body.layers[: config.num_hidden_layers])),
            self._norm(body.norm),
            self._linear(self.model.lm_head, 1 / config.logits_scaling if scaled else 1.0),
            self.dtype,
            self.device,
        )

    def _block(self, layer: Any) -> Block:
        architecture = self.architecture
        self._expect(layer, "DecoderLayer")
        scale = layer.residual_multiplier if architecture.scaled else 1.0
        half = DELTA_NET if hasattr(layer, DELTA_NET.name) else architecture.attention
        mixer, mlp = getattr(layer, half.name), getattr(layer, architecture.mlp.name)
        spec = self._delta_net(mixer) if half is DELTA_NET else self._attention(mixer)
        inputs, inner_norm, output = self._half(mixer, half, scale)
        return Block(
            self._norm(layer.input_layernorm),
            inputs,
            spec,
            inner_norm,
            output,
            self._norm(layer.post_attention_layernorm),
            self._experts(mlp) if hasattr(mlp, "experts") else self._mlp(mlp, scale),
        )

    def _half(
        self, module: Any, half: Half, scale: float
    ) -> tuple[tuple[Linear, ...], Norm | None, Linear]:
        return (
            tuple(self._linear(getattr(module, name)) for name in half.inputs),
            self._norm(getattr(module, half.inner_norm)) if half.inner_norm else None,
            self._linear(getattr(module, half.output), scale),
        )

    def _attention(self, module: Any) -> Attention:
        self._expect(module, "Attention")
        normed = hasattr(module, "q_norm")
        return Attention(
            self.config.num_attention_heads,
            self.config.num_key_value_heads,
            module.head_dim,
            module.scaling,
            self.rope,
            (self._norm(module.q_norm), self._norm(module.k_norm)) if normed else None,
            self.architecture.gated_attention,
        )

    def _delta_net(self, module: Any) -> DeltaNet:
        self._expect(module, "GatedDeltaNet")
        conv, norm = module.conv1d, self._expect(module.norm, "RMSNormGated")
        if type(conv) is not nn.Conv1d or conv.bias is not None or module.activation != "silu":
            raise Unsupported(f"{self.names[conv]} is not a plain convolution followed by SiLU")
        return DeltaNet(
            module.num_k_heads,
            module.num_v_heads,
            module.head_k_dim,
            module.head_v_dim,
            self._tensor(conv, "weight")[:, 0],
            self._tensor(module, "A_log"),
            self._tensor(module, "dt_bias"),
            Norm(self._weight(norm), norm.variance_epsilon),
        )

    def _mlp(self, module: Any, scale: float) -> Mlp:
        self._expect(module, "MLP")
        gate_up, inner_norm, down = self._half(module, self.architecture.mlp, scale)
        return Mlp(gate_up, self._gate(module.act_fn), inner_norm, down)

    def _experts(self, module: Any) -> Experts:
        self._expect(module, "SparseMoeBlock")
        router, experts = self._expect(module.gate, "TopKRouter"), module.experts
        self._expect(experts, "Experts")
        gate_up, down = (self._stacked(experts, name) for name in ("gate_up_proj", "down_proj"))
        return Experts(
            Linear(self._weight(router)),
            gate_up,
            down,
            self._gate(experts.act_fn),
            len(router.weight),
            router.top_k,
            getattr(router, "norm_topk_prob", True),
        )

    def _stacked(self, experts: nn.Module, name: str) -> Linear:
        if type(getattr(experts, name)) is GroupedLinear:
            return self._packed(getattr(experts, name))
        return Linear(self._weight(experts, name).flatten(0, 1))

    def _embedding(self, module: Any, scale: float) -> Embedding:
        if type(module) is BitEmbedding:
            table = self._packed(module)
            assert not isinstance(table.transform, Norm)
            return Embedding(table.weight, table.transform, scale)
        if type(module) is not nn.Embedding or module.max_norm is not None:
            raise self._foreign(module)
        return Embedding(self._weight(module), scale=scale)

    def _linear(self, module: Any, scale: float = 1.0) -> Linear:
        if type(module) not in (nn.Linear, BitLinear, Int8Linear):
            raise self._foreign(module)
        bias = None if module.bias is None else self._tensor(module, "bias")
        if type(module) is nn.Linear:
            return Linear(self._weight(module), bias, scale=scale)
        return replace(self._packed(module), bias=bias, scale=scale)

    def _packed(self, module: Any) -> Linear:
        self._tensor(module, "codes"), self._tensor(module, "scales")
        return Linear(module.packed, None, module.activations, self._transform(module))

    def _transform(self, module: Any) -> Rotation | Norm | None:
        transform = module.input_transform
        if transform is None:
            return None
        if type(transform) is InputRMSNorm:
            return Norm(self._tensor(transform, "weight"), transform.eps)
        if type(transform) is not Hadamard:
            raise self._foreign(transform)
        signs = self._tensor(transform, "signs")
        for known in reversed(self.rotations):
            if known.block_size == transform.block_size and torch.equal(known.signs, signs):
                return known
        self.rotations.append(Rotation(transform.block_size, signs))
        return self.rotations[-1]

    def _norm(self, module: Any) -> Norm:
        self._expect(module, "RMSNorm")
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Norm(self._weight(module), eps, self.architecture.norm_offset)

    def _gate(self, activation: nn.Module) -> Gate:
        if type(activation).__name__ not in _GATES:
            raise self._foreign(activation)
        return _GATES[type(activation).__name__]

    def _weight(self, module: nn.Module, key: str = "weight") -> torch.Tensor:
        weight = self._tensor(module, key)
        if weight.dtype != self.dtype:
            name = self.names[module]
            raise Unsupported(f"{name} is in {weight.dtype}, and the embedding in {self.dtype}")
        return weight

    def _tensor(self, module: nn.Module, key: str) -> torch.Tensor:
        """Kernels get its raw address."""
        tensor: torch.Tensor = getattr(module, key)
        name = f"{self.names[module]}.{key}"
        if tensor.device != self.device:
            raise Unsupported(f"the model is spread over {self.device} and {tensor.device}")
        if tensor.data_ptr() % _ALIGNMENT or not tensor.is_contiguous():
            raise Unsupported(f"{name} is a view that is not aligned or not contiguous")
        return tensor.detach()

    def _expect(self, module: nn.Module, *parts: str) -> Any:
        kind = type(module)
        if isinstance(module, BitExperts):
            kind = module._float_class
        named = kind.__name__ in [self.architecture.prefix + part for part in parts]
        if not named or not kind.__module__.startswith("transformers.models."):
            raise self._foreign(module)
        return module

    def _foreign(self, module: nn.Module) -> Unsupported:
        kind = type(module)
        name = self.names.get(module) or "the model"
        return Unsupported(f"{name} is a {kind.__module__}.{kind.__name__}")


def _rope_table(rotary: Any, count: int) -> torch.Tensor:
    """From the model's own frequencies, so that any fixed RoPE scaling carries over."""
    # Dynamic scaling changes `inv_freq` during a long request, and resets it for a short one.
    resets = rotary.rope_type == "longrope" or (
        rotary.rope_type == "dynamic" and rotary.max_seq_len_cached > rotary.original_max_seq_len
    )
    frequencies = (rotary.original_inv_freq if resets else rotary.inv_freq).float()
    angles = torch.arange(count, device=frequencies.device)[:, None] * frequencies
    table: torch.Tensor = torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.attention_scaling
    return table
