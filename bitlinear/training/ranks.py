"""Data parallelism: every rank holds the whole student and takes a share of each batch."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    """The processes that `torchrun` or Accelerate started, or else this one alone."""

    def __init__(self, device: torch.device) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)  # where NCCL stages the objects that it gathers
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        joined = dist.is_available() and dist.is_initialized()
        self.index, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """In place, in one exchange."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            parts = flat.div_(self.count).split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view_as(tensor))

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.count > 1:
            for tensor in tensors:
                sent = tensor.contiguous()
                dist.broadcast(sent, 0)
                tensor.copy_(sent)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values
