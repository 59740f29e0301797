"""vLLM's routed experts on packed matrices. The router stays vLLM's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from bitlinear.checkpoints.storage.stored import Checkpoint
from bitlinear.grouped import GroupedLinear
from bitlinear.integrations.vllm import shards
from bitlinear.packing import PackedTensor


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, names: list[str]) -> None:
        """`names` are those of the gate and up projections, and of the down projection."""
        super().__init__(moe)
        self.names = names
        if moe.activation.value != "silu" or moe.has_bias:
            raise ValueError(f"{names[0]}: packed experts in vLLM need SiLU and no bias")
        if moe.is_lora_enabled or moe.moe_parallel_config.dp_size > 1:
            raise ValueError("packed experts cannot be served with LoRA or data parallelism")

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        layer.w2_weight = nn.Parameter(torch.empty(0), requires_grad=False)  # tells the device

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *args: Any, **options: Any) -> None:
        return None

    def load(self, layer: Any, checkpoint: Checkpoint) -> None:
        parallel, count = self.moe.moe_parallel_config, self.moe.num_experts
        rank, ranks = parallel.tp_rank, parallel.tp_size
        gate_up, down = (shards.read_weight(checkpoint, name) for name in self.names)
        if ranks > 1:
            if down.activations == "int8":
                raise ValueError(f"cannot split {self.names[1]}, whose activations are int8")
            down = shards.input_shard(down, rank, ranks, self.names[1])
            rows = torch.arange(gate_up.matrix.shape[0]).view(2 * count, ranks, -1)
            gate_up = gate_up.rows(rows[:, rank].flatten())
        layer.parts = nn.ModuleList()
        for matrix, activations, transform in (gate_up, down):
            assert isinstance(matrix, PackedTensor)
            part = GroupedLinear(matrix, count, activations, input_transform=transform)
            layer.parts.append(part.to(layer.w2_weight.device))

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: Any = None,
    ) -> torch.Tensor:
        gate_up, down = layer.parts
        gate, up = gate_up(x, topk_ids).flatten(0, 1).chunk(2, dim=-1)
        y = down(F.silu(gate) * up, topk_ids.reshape(-1, 1)).view(*topk_ids.shape, -1)
        return (y * topk_weights.unsqueeze(-1)).sum(dim=1).to(x.dtype)
