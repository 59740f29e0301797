"""vLLM's linear layers, embeddings and heads on packed matrices."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear

from bitlinear.checkpoints.storage.stored import Checkpoint
from bitlinear.embedding import BitEmbedding
from bitlinear.integrations.vllm import shards
from bitlinear.packed_module import PackedModule
from bitlinear.parallel.shards import rounded_as_whole_rows


class PackedMethod(LinearMethodBase):
    """`names` are the checkpoint's matrices that the layer is made of, from top to bottom."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        # LoRA and the tying of heads look for a weight, if only to learn its device.
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)

    def load(self, layer: Any, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        outputs = [part(x) for part in layer.parts]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        return y if bias is None else y + bias


class LinearMethod(PackedMethod):
    _rounds_over_ranks = False

    def load(self, layer: Any, checkpoint: Checkpoint) -> None:
        weights = [shards.read_weight(checkpoint, name) for name in self.names]
        if isinstance(layer, RowParallelLinear):
            ranges, outputs = [range(layer.output_size)], layer.output_size
        else:
            ranges, outputs = _own_rows(layer)
        shapes = [tuple(weight.matrix.shape) for weight in weights]
        if sum(rows for rows, _ in shapes) != outputs or {n for _, n in shapes} != {
            layer.input_size
        }:
            raise ValueError(
                f"{layer.prefix} is {outputs} x {layer.input_size} by the model's config, but "
                f"the checkpoint's {', '.join(self.names)} are {shapes}"
            )
        weights = shards.joined(shards.output_shards(weights, ranges))
        if isinstance(layer, RowParallelLinear) and layer.tp_size > 1:
            weight = shards.input_shard(weights[0], layer.tp_rank, layer.tp_size, self.names[0])
            self._rounds_over_ranks = weight.activations == "int8"
            if self._rounds_over_ranks:
                layer.rotation = weight.transform and weight.transform.to(layer.weight.device)
                weight = shards.Weight(weight.matrix)
            weights = [weight]
        layer.parts = nn.ModuleList(
            shards.linear_layer(each, layer.weight.device, layer.params_dtype) for each in weights
        )

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not self._rounds_over_ranks:
            return super().apply(layer, x, bias)
        x = x if layer.rotation is None else layer.rotation(x)
        rounded, gain = rounded_as_whole_rows(x, _largest_over_ranks)
        y = (layer.parts[0](rounded) / gain).to(x.dtype)
        return y if bias is None else y + bias


class VocabularyMethod(PackedMethod):
    """An embedding or a head. `tables` holds each one's share, so that tied ones have one copy."""

    def __init__(self, name: str, tables: dict[object, PackedModule]) -> None:
        super().__init__([name])
        self._tables = tables

    def load(self, layer: Any, checkpoint: Checkpoint) -> None:
        (name,) = self.names
        stored, own = checkpoint.layers[name], layer.shard_indices
        if stored.record.shape != (layer.org_vocab_size, layer.embedding_dim):
            raise ValueError(
                f"the model's vocabulary is {layer.org_vocab_size} x {layer.embedding_dim} by its "
                f"config, but {name} is {stored.record.shape}"
            )
        key = (stored.read, repr(stored.record.input_transform))  # equal for a tied pair
        if key not in self._tables:
            weight = shards.read_weight(checkpoint, name)
            weight = weight.rows(slice(own.org_vocab_start_index, own.org_vocab_end_index))
            weight = shards.padded(weight, layer.num_embeddings_per_partition)
            head: Any = shards.linear_layer(weight, layer.weight.device, layer.params_dtype)
            self._tables[key] = head
        head = self._tables[key]
        layer.parts = nn.ModuleList([head])
        if stored.record.kind == "embedding":
            options = {"input_transform": head.input_transform, "dtype": layer.params_dtype}
            layer.table = BitEmbedding(head.packed, **options)

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        return layer.table(ids)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        return layer


def _own_rows(layer: Any) -> tuple[list[range], int]:
    """This rank's rows of each part of a fused projection, and how many rows all ranks have."""
    ranges, start = [], 0
    for size, rank, ranks in _partitions(layer):
        ranges.append(range(start + rank * size, start + (rank + 1) * size))
        start += ranks * size
    return ranges, start


def _partitions(layer: Any) -> Iterator[tuple[int, int, int]]:
    is_split = hasattr(layer, "output_size_per_partition")
    for index, size in enumerate(layer.output_partition_sizes):
        # With fewer KV heads than ranks, neighbouring ranks hold the same head.
        copies = getattr(layer, "num_kv_head_replicas", 1) if index else 1
        yield (size, layer.tp_rank // copies, layer.tp_size // copies) if is_split else (size, 0, 1)


def _largest_over_ranks(values: torch.Tensor) -> torch.Tensor:
    return tensor_model_parallel_all_gather(values, dim=-1).amax(dim=-1, keepdim=True)
