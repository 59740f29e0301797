"""Acting once another library is imported, without importing it for those who don't use it."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, list[Callable[[], None]]] = {}


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call it now if the module `name` is imported, or else right after that module has run."""
    if name in sys.modules:
        callback()
        return
    if not _callbacks:
        sys.meta_path.insert(0, _Watcher())
    _callbacks.setdefault(name, []).append(callback)


def wrap_method(owner: type, method: Callable[..., Any]) -> None:
    """Put `method(self, original, ...)` in the place of the method or classmethod of its name."""
    found = inspect.getattr_static(owner, method.__name__)
    original = found.__func__ if isinstance(found, classmethod) else found

    @functools.wraps(original)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, original, *args, **kwargs)

    setattr(owner, method.__name__, wrapped if found is original else classmethod(wrapped))


class _Watcher(MetaPathFinder):
    """Leaves the finding to the other finders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        others = [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, _callbacks[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, callbacks: list[Callable[[], None]]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for callback in self._callbacks:
            callback()
