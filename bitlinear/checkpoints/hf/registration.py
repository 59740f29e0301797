"""Making transformers know our format, without importing it for those who don't use it."""

import importlib
import sys
import warnings

from bitlinear.checkpoints.hf import methods
from bitlinear.import_hooks import when_imported

_REGISTRY = "transformers.quantizers.auto"
_MODELS = "transformers.modeling_utils"


def register_with_transformers() -> None:
    """Now if transformers has imported those modules, or else as soon as it does."""
    when_imported(_REGISTRY, _register)
    when_imported(_MODELS, lambda: methods.extend(sys.modules[_MODELS].PreTrainedModel))


def _register() -> None:
    try:
        importlib.import_module(methods.QUANTIZER)
    except (ImportError, ValueError) as error:
        # This runs inside the user's `import transformers`, which must not fail on our account.
        warnings.warn(f"from_pretrained cannot open bitlinear models: {error}", stacklevel=2)
