"""diffusers' `save_pretrained` and `from_pretrained` for packed models, and so for pipelines."""

import importlib
import warnings

from bitlinear.import_hooks import when_imported


def register_with_diffusers() -> None:
    when_imported("diffusers.models.modeling_utils", _register)


def _register() -> None:
    try:
        importlib.import_module(f"{__name__}.quantizer").register()
    except (ImportError, AttributeError) as error:
        # This runs inside the user's `import diffusers`, which must not fail on our account.
        warnings.warn(
            f"this version of diffusers cannot hold bitlinear layers: {error}", stacklevel=2
        )
