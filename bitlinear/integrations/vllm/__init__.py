"""A quantization plugin for vLLM, which finds `register` through an entry point.

vLLM builds the model and loads the floats. Packed matrices come straight from our own readers, so
they are checked as `load` checks them and never pass through a float parameter.
"""

import warnings


def register() -> None:
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from bitlinear.integrations.vllm.config import METHOD, VllmBitLinearConfig
    except ImportError as error:
        # Every vLLM in this environment runs this, also to serve other models.
        warnings.warn(f"this version of vLLM cannot serve bitlinear models: {error}", stacklevel=2)
        return
    register_quantization_config(METHOD)(VllmBitLinearConfig)
