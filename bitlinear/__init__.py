"""Fast ternary (1.58-bit) linear layers for PyTorch."""

from typing import TYPE_CHECKING, Any

from bitlinear.checkpoints import from_cortex, load, load_into, load_tokenizer, save
from bitlinear.checkpoints.hf.registration import register_with_transformers
from bitlinear.crosscheck import debug
from bitlinear.decoding import SlowGenerationWarning, generate
from bitlinear.fitting import pack
from bitlinear.integrations.diffusers import register_with_diffusers
from bitlinear.integrations.peft import register_with_peft
from bitlinear.integrations.sentence_transformers import register_with_sentence_transformers
from bitlinear.layer import BitLinear
from bitlinear.packing import PackedTensor
from bitlinear.pooling import embed
from bitlinear.swap import convert, dequantize
from bitlinear.training import distill
from bitlinear.transforms import Hadamard

if TYPE_CHECKING:
    from bitlinear.checkpoints.hf.quantizer import BitLinearConfig as BitLinearConfig

__version__ = "0.1.0"

# BitLinearConfig is public too, but naming it here would make `import *` need transformers.
__all__ = [
    "BitLinear",
    "Hadamard",
    "PackedTensor",
    "SlowGenerationWarning",
    "convert",
    "debug",
    "dequantize",
    "distill",
    "embed",
    "from_cortex",
    "generate",
    "load",
    "load_into",
    "load_tokenizer",
    "pack",
    "save",
]


def __getattr__(name: str) -> Any:
    if name != "BitLinearConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from bitlinear.checkpoints.storage.extras import require

    require("transformers", "BitLinearConfig")
    from bitlinear.checkpoints.hf.quantizer import BitLinearConfig

    return BitLinearConfig


register_with_transformers()
register_with_diffusers()
register_with_sentence_transformers()
register_with_peft()
