"""Making transformers know our format, without importing it for those who don't use it."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from torch import nn

from bitlinear.import_hooks import when_imported
from bitlinear.swap import Report
from bitlinear.swap.roles import is_transformers_model

_Options = ParamSpec("_Options")

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = "bitlinear.checkpoints.hf.quantizer"


def register_with_transformers() -> None:
    """Register now if transformers has its table of quantizers, or else as soon as it does."""
    when_imported(_REGISTRY, _register)


def enable_save_pretrained(model: nn.Module) -> None:
    """Make `save_pretrained` write our format for the transformers models in `model`."""
    if is_transformers_model(model):
        importlib.import_module(_QUANTIZER).attach_quantizer(model)
    else:
        for child in model.children():
            enable_save_pretrained(child)


def enabling_save_pretrained(
    convert: Callable[Concatenate[nn.Module, _Options], Report],
) -> Callable[Concatenate[nn.Module, _Options], Report]:
    """`convert`, followed by `enable_save_pretrained`: `swap` knows nothing of checkpoints."""

    @functools.wraps(convert)
    def convert_and_enable(
        model: nn.Module, *args: _Options.args, **kwargs: _Options.kwargs
    ) -> Report:
        report = convert(model, *args, **kwargs)
        enable_save_pretrained(model)
        return report

    return convert_and_enable


def _register() -> None:
    try:
        importlib.import_module(_QUANTIZER)
    except (ImportError, ValueError) as error:
        # This runs inside the user's `import transformers`, which must not fail on our account.
        warnings.warn(f"from_pretrained cannot open bitlinear models: {error}", stacklevel=2)
