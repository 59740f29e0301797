"""The operations of a decoder that a backend provides for generation, and the records they take.

Records point at the model's own tensors, which are contiguous, aligned and on one device. They
last as long as the ops and hash by identity, so a backend can cache by them. Activations are
`[rows, width]` in the model's dtype or wider, and the residual stream is float32.
`torch_decoder/` is the reference for every operation.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch

from bitlinear.backends.base import Activations
from bitlinear.int8 import Matrix

Result = TypeVar("Result")
Gate = Literal["silu", "relu2"]


class Unsupported(Exception):
    """Why the fast path cannot serve a model or a request."""


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm: `x / sqrt(mean(x * x) + eps) * (offset + weight)`, in float32."""

    weight: torch.Tensor
    eps: float
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Rotation:
    """The Hadamard transform `H(signs * x)`. Layers that rotate alike share one record."""

    block_size: int
    signs: torch.Tensor  # int8 [in]


@dataclass(frozen=True, eq=False)
class Linear:
    """`(transform(x) @ weight.T + bias) * scale`."""

    weight: Matrix | torch.Tensor
    bias: torch.Tensor | None = None
    activations: Activations = "float"
    transform: Rotation | Norm | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Embedding:
    """A row of `weight`, then the inverse of `rotation`, times `scale`."""

    weight: Matrix | torch.Tensor
    rotation: Rotation | None = None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the first `size` values of a head, pairing each with the one `size / 2` away."""

    size: int
    # table(positions) is float32 [positions, size]: the cosines, then the sines.
    table: Callable[[int], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention over a KV cache. Its inputs are the queries, keys and values."""

    heads: int
    kv_heads: int
    head_size: int
    scaling: float
    rope: Rope  # one record for all blocks
    head_norms: tuple[Norm, Norm] | None = None  # of queries and of keys, before RoPE
    # Each head's query is followed by a gate, whose sigmoid multiplies that head's output.
    gated: bool = False


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """The gated delta rule, from its convolution to its gated norm. Its inputs: qkv, z, b, a."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv: torch.Tensor  # [channels, taps], the newest tap last
    a_log: torch.Tensor  # [value_heads]; these three may each have any float dtype
    dt_bias: torch.Tensor
    norm: Norm  # of each value head, before the product with silu(z)


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, of which the largest `active` of softmax(router(x)) weigh and sum the outputs."""

    router: Linear  # [count, hidden]
    gate_up: Linear  # [count * 2 * inner, hidden]: each expert's gate rows, then its up rows
    down: Linear  # [count * hidden, inner]
    gate: Gate
    count: int
    active: int
    renormalize: bool  # whether the chosen weights are scaled to sum to 1


class Prologue(NamedTuple):
    """The input `norm(gate(x) * up)` of some layers, not yet computed.

    The engine never looks into what `project` and a mixer's `step` return, so a backend may pass
    itself unfinished work there, such as the parts of split-KV attention.
    """

    x: torch.Tensor
    norm: Norm | None = None
    up: torch.Tensor | None = None
    gate: Gate | None = None
    pending: torch.Tensor | None = None  # is first added into x, the residual stream, in place


@dataclass(frozen=True, eq=False)
class Sequences:
    """What the steps of a batch read and the sampler advances. Both tensors are int64 [batch]."""

    tokens: torch.Tensor  # the next input, or -1 after logits that were not finite
    positions: torch.Tensor  # of those tokens


class Chunk(NamedTuple):
    """Part of the prompts: equally many rows of each, padding last. Both are int64 [batch]."""

    starts: torch.Tensor  # the first row's position; 0 begins anew, whatever state there was
    lengths: torch.Tensor  # the real tokens; 0 for a prompt that has ended, whose state stays


class Sampling(NamedTuple):
    """In transformers' order: penalties, bans, temperature, top-k, top-p, min-p, the draw."""

    temperature: float = 0.0  # 0 is greedy: the first of the largest logits
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # for the tokens of the prompt and the new ones
    presence_penalty: float = 0.0  # these two count the new tokens only
    frequency_penalty: float = 0.0
    penalty_window: int = 0  # penalties see only so many of the latest tokens; 0 for all
    # (token, count): the token cannot be one of the first `count` new ones. No token occurs twice.
    bans: tuple[tuple[int, int], ...] = ()
    seed: int = 0  # below 2**63


class Mixer(Protocol):
    """One block's attention or delta rule, with its state for a batch of sequences."""

    # The state that cannot be rewound, unlike a KV cache. The engine may save and restore it.
    recurrent: Sequence[torch.Tensor]

    def reserve(self, capacity: int) -> bool:
        """Make room for so many positions and keep the state, or with 0 free it.

        Returns whether captured work is still valid. A new mixer has no room.
        """

    def prefill(self, inputs: Sequence[torch.Tensor], chunk: Chunk) -> torch.Tensor:
        """Padding may lie past the capacity. It changes no state, and its outputs are not read."""

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """One token of each sequence, at its position."""


class Sampler(Protocol):
    """Chooses the next tokens, and keeps the history that penalties need."""

    def start(self, sampling: Sampling, prompts: torch.Tensor, new_tokens: int) -> Hashable:
        """Begin a request. Work that was captured under an equal returned key is still valid.

        prompts: int64 [batch, width] on the CPU, padded on the left with -1.
        new_tokens: the most that will be chosen.
        """

    def choose(self, logits: torch.Tensor) -> None:
        """Set each sequence's token from logits of any float dtype, and add 1 to its position."""

    def sample(self, head: Linear, prologue: Prologue) -> None:
        """`choose` from the head's output, of which only what can be chosen need be computed."""

    def fetch(self) -> Callable[[], list[int]]:
        """Queue a read of the latest tokens, and return what waits for it. Never captured."""


class DecoderOps(Protocol):
    """Made by a backend's `decoder_ops(device, dtype, stages)`, once for a model.

    `stages` holds the layers of a step in their order, those with one input together (for experts,
    the router), so that a backend can fetch the next weights early. Whatever a backend cannot do,
    it refuses with Unsupported.
    """

    # How many steps the host queues before it waits for a token. Above 0 launches are taken to be
    # dear: batches and prompts are padded to a few sizes, and the chunks are captured too.
    steps_ahead: int

    def running(self) -> AbstractContextManager[object]:
        """Surrounds each request. Weights may have changed in place before it, and may after it."""

    def deferring(self) -> AbstractContextManager[object]:
        """Within it nothing that the ops return is read, so their work may wait for its end."""

    def embed(self, table: Embedding, tokens: torch.Tensor) -> torch.Tensor:
        """A new residual stream for int64 `tokens [rows]`, of which -1 counts as 0."""

    def project(self, layers: Sequence[Linear], prologue: Prologue) -> list[torch.Tensor]:
        """Each layer's output."""

    def add_to(
        self, residual: torch.Tensor, layer: Linear, prologue: Prologue
    ) -> torch.Tensor | None:
        """Add the layer's output to the residual, or return it as the next prologue's `pending`."""

    def add_mlp(
        self,
        gate_up: Sequence[Linear],
        gate: Gate,
        inner_norm: Norm | None,
        down: Linear,
        prologue: Prologue,
    ) -> torch.Tensor | None:
        """Like `add_to` for a gated MLP, where the residual is `prologue.x`."""

    def add_experts(self, experts: Experts, prologue: Prologue) -> torch.Tensor | None:
        """The same for experts."""

    def mixers(self, specs: Sequence[Attention | DeltaNet], sequences: Sequences) -> list[Mixer]:
        """A mixer for each block."""

    def sampler(self, sequences: Sequences, vocabulary: int) -> Sampler: ...

    def compile_ahead(self, works: Sequence[Callable[[], object]]) -> None:
        """Make ready, all at once, what is about to be captured. Each may run as a trial."""

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """What repeats `work` on the same tensors.

        Where `steps_ahead` is 0, `work` calls these ops, mixers' steps and the sampler, and no
        operation of torch; capturing must not run it. Elsewhere it may run once, as a trial.
        """
