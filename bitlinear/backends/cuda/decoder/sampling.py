"""Choosing tokens on the GPU, and reading them while later steps run."""

from collections.abc import Callable
from itertools import cycle

import torch

from bitlinear.backends.decoder import DecoderOps, Sequences
from bitlinear.backends.torch_decoder.sampling import TorchSampler

# Steps that are queued while the host looks at an earlier one. They keep the GPU busy, and are
# wasted when all sequences have ended.
STEPS_AHEAD = 3


class CudaSampler(TorchSampler):
    def __init__(self, ops: DecoderOps, sequences: Sequences, vocabulary: int) -> None:
        super().__init__(ops, sequences, vocabulary)
        shape = (STEPS_AHEAD + 1, len(sequences.tokens))
        self.host_tokens = cycle(
            torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=True).unbind()
        )

    def fetch(self) -> Callable[[], list[int]]:
        tokens = next(self.host_tokens).copy_(self.sequences.tokens, non_blocking=True)
        arrival = torch.cuda.current_stream().record_event()

        def wait() -> list[int]:
            arrival.synchronize()
            return tokens.tolist()

        return wait
