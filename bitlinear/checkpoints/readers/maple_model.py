"""Maple as a transformers model, put together from parts of others. Importing this registers it.

It is Mellum's mixture of experts, with GLM's attention for its partial RoPE.
"""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, MellumConfig, MellumForCausalLM
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.integrations.moe import use_experts_implementation
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeAttention
from transformers.models.mellum.modeling_mellum import MellumExperts, MellumTopKRouter


class MapleConfig(MellumConfig):
    model_type = "maple"

    swiglu_limit: float = 7.0
    use_qk_norm: bool = True


@use_experts_implementation
class MapleExperts(MellumExperts):
    def _apply_gate(self, gate_up: torch.Tensor) -> torch.Tensor:
        limit: Any = self.config.swiglu_limit  # type: ignore[union-attr]
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        out = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == expert)
            inner = self._apply_gate(F.linear(hidden_states[tokens], self.gate_up_proj[expert]))
            weighted = F.linear(inner, self.down_proj[expert]) * top_k_weights[tokens, slots, None]
            out.index_add_(0, tokens, weighted.to(out.dtype))
        return out


class MapleRouter(MellumTopKRouter):
    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits = F.linear(hidden_states.flatten(0, -2).float(), self.weight.float())
        chosen, experts = logits.topk(self.top_k, dim=-1)
        return logits, chosen.softmax(dim=-1), experts


class MapleForCausalLM(MellumForCausalLM):
    config: MapleConfig
    # GLM's attention leaves the sliding window to the mask, which these ignore.
    _supports_flash_attn = False
    _keep_in_fp32_modules_strict = ["mlp.gate.weight"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        layer: Any
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = Glm4MoeAttention(config, index)
            layer.mlp.gate, layer.mlp.experts = MapleRouter(config), MapleExperts(config)
        self.post_init()


AutoConfig.register(MapleConfig.model_type, MapleConfig, exist_ok=True)
AutoModelForCausalLM.register(MapleConfig, MapleForCausalLM, exist_ok=True)
register_checkpoint_conversion_mapping(
    MapleConfig.model_type, get_checkpoint_conversion_mapping("mellum"), overwrite=True
)
