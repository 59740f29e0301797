"""Making transformers know our format, without importing it for those who don't use it."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Concatenate, ParamSpec

from torch import nn

from bitlinear.swap import Report
from bitlinear.swap.selection import is_transformers_model

_Options = ParamSpec("_Options")

_REGISTRY = "transformers.quantizers.auto"
_QUANTIZER = "bitlinear.checkpoints.hf.quantizer"


def register_with_transformers() -> None:
    """Register now if transformers has its table of quantizers, or else as soon as it does."""
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _RegistryWatcher())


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


class _RegistryWatcher(MetaPathFinder):
    """Leaves the finding to the other finders, and registers once the module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        others = [finder for finder in sys.meta_path if not isinstance(finder, _RegistryWatcher)]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register()
