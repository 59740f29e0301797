"""transformers' decoders whose computation we know: how each differs from Llama."""

from typing import NamedTuple


class Half(NamedTuple):
    """The module names of a block's mixer or MLP."""

    name: str
    inputs: tuple[str, ...]  # the layers that read the residual stream
    output: str  # the layer that adds to it
    inner_norm: str = ""  # just before that layer


ATTENTION = Half("self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj")
MLP = Half("mlp", ("gate_proj", "up_proj"), "down_proj")
DELTA_NET = Half("linear_attn", ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), "out_proj")


class Architecture(NamedTuple):
    prefix: str  # of its class names
    attention: Half = ATTENTION
    mlp: Half = MLP
    norm_offset: float = 0.0  # is added to the weights of its RMS norms
    gated_attention: bool = False
    # Whether its config has factors for the embedding, each half's output and the logits.
    scaled: bool = False
    shards: bool = True  # whether `load` can split it over ranks


_QWEN3_5 = Architecture("Qwen3_5", norm_offset=1.0, gated_attention=True, shards=False)

# By the config's model_type.
ARCHITECTURES = {
    "llama": Architecture("Llama"),
    "mistral": Architecture("Mistral"),
    "qwen2": Architecture("Qwen2"),
    "qwen3": Architecture("Qwen3"),
    "bitnet": Architecture(
        "BitNet",
        ATTENTION._replace(inner_norm="attn_sub_norm"),
        MLP._replace(inner_norm="ffn_sub_norm"),
    ),
    "granite": Architecture("Granite", scaled=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Architecture("Qwen3Moe", shards=False),
    "mixtral": Architecture("Mixtral", shards=False),
}
