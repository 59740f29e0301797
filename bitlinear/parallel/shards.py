"""A BitLinear that holds one rank's share of a layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from bitlinear import operators
from bitlinear.backends.fallback import int8_factor, on_exact_steps
from bitlinear.layer import BitLinear
from bitlinear.parallel.collectives import largest, relaid, shared, summed
from bitlinear.rotating import rotate
from bitlinear.splits import Part, Split
from bitlinear.transforms import Hadamard

WHOLE = Replicate()
BY_FEATURES = Shard(-1)


class Layouts(NamedTuple):
    """How the layer's input comes, and how its output is wanted."""

    input: Placement
    output: Placement
    local_output: bool = True


class ShardedBitLinear(BitLinear):
    """`in_features`, `out_features` and `packed` are those of this rank's share."""

    split: Split
    mesh: DeviceMesh
    layouts: Layouts

    @classmethod
    def take_over(cls, layer: Any, split: Split, mesh: DeviceMesh, layouts: Layouts) -> None:
        """`layer` holds its share already. It changes in place, as `parallelize_module` needs."""
        layer.__class__ = cls
        layer.split, layer.mesh, layer.layouts = split, mesh, layouts

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        mesh, (given, wanted, local_output) = self.mesh, self.layouts
        transform = self.input_transform
        if isinstance(transform, Hadamard) and self._holds_whole_blocks(transform):
            signs = transform.signs.chunk(self.split.ranks)[self.split.rank]
            x = operators.autocast(relaid(x, mesh, given, BY_FEATURES))
            x, given = rotate(x, signs, transform.block_size, False, self.backend), BY_FEATURES
        elif transform is not None:  # it needs whole rows
            x, given = transform(relaid(x, mesh, given, WHOLE)), WHOLE
        if self.split.axis == "outputs":
            x = shared(relaid(x, mesh, given, WHOLE), mesh)
            y = operators.linear(x, self.codes, self.scales, bias, self._settings)
            y = relaid(y, mesh, BY_FEATURES, wanted)
        else:
            y = self._sum_of_parts(relaid(x, mesh, given, BY_FEATURES), bias)
            y = relaid(y, mesh, WHOLE, wanted)
        return y if local_output else DTensor.from_local(y, mesh, [wanted], run_check=False)

    def _holds_whole_blocks(self, rotation: Hadamard) -> bool:
        return self.split.axis == "inputs" and self.in_features % rotation.block_size == 0

    def _sum_of_parts(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        x, gain = operators.autocast(x), None
        if self.activations == "int8":
            x, gain = rounded_as_whole_rows(x, partial(largest, mesh=self.mesh))
        settings = self._settings._replace(activations="float")
        part = operators.linear(x, self.codes, self.scales, None, settings)
        total = summed(part.to(torch.promote_types(x.dtype, torch.float32)), self.mesh)
        if gain is not None:
            total = total / gain
        return (total if bias is None else total + bias).to(x.dtype)

    def dense_weight(self, dtype: torch.dtype) -> torch.Tensor:
        raise RuntimeError(
            "a sharded layer has no whole weight on this rank: call the layer, "
            "or take this rank's share from its .packed"
        )

    def extra_repr(self) -> str:
        split = self.split
        return f"{super().extra_repr()}, {split.axis} split over {split.ranks} ranks"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """As DTensors: a distributed checkpoint takes plain tensors to be alike on all ranks."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, part in self._split_tensors(prefix).items():
            if key in destination:
                placements = [Shard(part.dim)]
                destination[key] = DTensor.from_local(destination[key], self.mesh, placements)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key, part in self._split_tensors(prefix).items():
            if isinstance(tensor := state_dict.get(key), DTensor):
                state_dict[key] = tensor.redistribute(placements=[Shard(part.dim)]).to_local()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _split_tensors(self, prefix: str) -> dict[str, Part]:
        parts = {"weight": self.split.codes, "scales": self.split.scales, "bias": self.split.bias}
        return {prefix + name: part for name, part in parts.items() if part is not None}


def rounded_as_whole_rows(
    x: torch.Tensor, largest_over_ranks: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` rounded to int8 by the maximum over all ranks and times a gain, and that gain.

    The int8 kernels would round by this rank's maximum, so the float ones get the result.
    """
    wide = x.detach().float()
    factor = int8_factor(largest_over_ranks(wide.abs().amax(dim=-1, keepdim=True)))
    rounded, gain = on_exact_steps((wide * factor).round_(), factor)
    if x.requires_grad:  # straight through the rounding
        rounded = rounded + (x - x.detach()) * gain
    return rounded.to(x.dtype), gain
