"""The decoder's forward pass on our kernels, for whole prompts and for one new token."""

from collections.abc import Callable

import torch

from bitlinear.backends.cuda.interface import Device
from bitlinear.decoding.attention import Attention
from bitlinear.decoding.description import Decoder
from bitlinear.decoding.linears import Feed, Linears


class Engine:
    """Holds the cache for `batch` sequences of up to `capacity` positions, and no weights."""

    def __init__(self, decoder: Decoder, gpu: Device, batch: int, capacity: int) -> None:
        self.decoder, self.batch, self.capacity = decoder, batch, capacity
        self.linears = Linears(gpu, decoder.dtype)
        self.attention = Attention(decoder, gpu, batch, capacity)

    def serves(self, decoder: Decoder, batch: int, positions: int) -> bool:
        same = decoder.fingerprint == self.decoder.fingerprint and batch == self.batch
        return same and positions <= self.capacity

    def prefill(self, prompts: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """The logits after each prompt. Padding comes last, where no real token attends to it."""
        residual, addend = self._blocks(prompts.flatten(), self.attention.over_prompts)
        last = torch.arange(self.batch, device=prompts.device) * prompts.shape[1] + lengths - 1
        self.attention.positions.copy_(lengths)
        return self._logits(residual[last], None if addend is None else addend[last])

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """The logits after one more token of each sequence. Can be captured in a CUDA graph."""
        logits = self._logits(*self._blocks(tokens, self.attention.for_new_tokens))
        self.attention.positions += 1
        return logits

    def _blocks(
        self, tokens: torch.Tensor, attend: Callable[[int, list[torch.Tensor]], torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The float32 residual stream, and an output that is still to be added to it."""
        linears, addend = self.linears, None
        residual = self.decoder.embedding(tokens).float()
        for index, block in enumerate(self.decoder.blocks):
            feed = Feed(residual, block.input_norm, addend=addend)
            mixed = attend(index, linears.project(block.query_key_value, feed))
            addend = linears.add_to(residual, block.output, Feed(mixed, block.attention_norm))
            gate, up = linears.project(block.gate_up, Feed(residual, block.mlp_norm, addend=addend))
            addend = linears.add_to(
                residual, block.down, Feed(gate, block.inner_norm, up, block.gate)
            )
        return residual, addend

    def _logits(self, residual: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        feed = Feed(residual, self.decoder.final_norm, addend=addend)
        return self.linears.project([self.decoder.head], feed)[0]
