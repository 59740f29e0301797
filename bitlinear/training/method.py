"""How a kind of model is trained, and what that asks of each step."""

from dataclasses import dataclass
from typing import NamedTuple

_WARM_UP = 0.02
_GUIDED_SHARE = 0.4
_SOFT_SHARE = 0.3


class Stage(NamedTuple):
    rate: float  # as a share of the peak
    softness: float
    guidance: float  # the weight of the hidden states' error in the loss
    dampening: float  # the pull on a latent towards its level, against the rate


@dataclass(frozen=True)
class Method:
    rate: float  # the peak, in distances between two levels
    muon: bool
    betas: tuple[float, float]
    muon_momentum: float = 0.95
    decay_share: float = 1.0  # of the schedule, at its end, in which the rate falls to zero
    first_softness: float = 0.0
    guided: bool = False
    last_dampening: float = 0.0
    centred: bool = False
    scale_rate: float = 0.15  # of a scale's logarithm, against that of the latents
    embedding_rate: float = 1.0  # against that of other float tensors

    def at(self, progress: float) -> Stage:
        """`progress` runs from 0 to 1."""
        return Stage(
            rate=min(0.1 + progress / _WARM_UP, 1, (1 - progress) / self.decay_share),
            softness=self.first_softness * max(1 - progress / _SOFT_SHARE, 0),
            guidance=self.guided * max(1 - progress / _GUIDED_SHARE, 0),
            dampening=self.last_dampening * progress,
        )


def choose_method(generates: bool, on_gpu: bool, calibrated: bool) -> Method:
    if not generates:
        # Such a model is soon near its teacher, where most of the error comes from trits that flip
        # to and fro. Momentum overshoots and so adds flips, and Muon adds more.
        return Method(
            rate=0.02,
            muon=False,
            betas=(0.7, 0.995),
            decay_share=0.5,
            last_dampening=0.4,
            centred=True,
            embedding_rate=0.25,  # with so long a memory, Adam takes huge steps on a rare token
        )
    if calibrated:
        return Method(0.012, on_gpu, (0.9, 0.95))
    # Rounded all at once, a language model forgets what its sampled text does not teach it again.
    # Hidden states guide it while its logits are still noise, and then only hold it back.
    return Method(
        rate=0.012,
        muon=on_gpu,
        betas=(0.9, 0.95),
        muon_momentum=0.9,
        decay_share=0.6,
        first_softness=0.8,
        guided=True,
        last_dampening=0.3,
        scale_rate=0.3,
    )
