"""Optional libraries."""

import importlib
from types import ModuleType

_REPAIRS = {
    "transformers": 'pip install "transformers>=5.17"',
    "huggingface_hub": "pip install huggingface_hub",
    "gguf": "pip install gguf",
}


def require(library: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {library} ({error}): {_REPAIRS[library]}") from error
