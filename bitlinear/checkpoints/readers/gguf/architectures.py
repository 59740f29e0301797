"""The GGUF architectures that we read: their transformers class, tensor names and own settings."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bitlinear.checkpoints.readers.gguf.settings import Settings
from bitlinear.checkpoints.readers.maple import rope_by_layer_type
from bitlinear.checkpoints.readers.minicpm import granite_settings

Config = dict[str, Any]

TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LLAMA_NAMES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sub_norm": "self_attn.attn_sub_norm",
    "attn_norm": "input_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_sub_norm": "mlp.ffn_sub_norm",
    "ffn_norm": "post_attention_layernorm",
}
_QWEN35_NAMES = _LLAMA_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_GEMMA_NAMES = _LLAMA_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERT_NAMES = _LLAMA_NAMES | {
    "ffn_gate_inp": "mlp.gate",
    **{
        f"ffn_{role}_exps": f"mlp.experts.{role}_proj" for role in ("gate", "up", "gate_up", "down")
    },
}
_GEMMA_27B_BLOCKS = 62


def _qwen35(settings: Settings, config: Config) -> Config:
    blocks, interval = config["num_hidden_layers"], settings.count("full_attention_interval", 4)
    recurrent = [(index + 1) % interval != 0 for index in range(blocks)]
    if "attention.recurrent_layers" in settings:
        recurrent = settings.flags("attention.recurrent_layers", blocks)
    key_heads, value_heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
    if value_heads % key_heads:
        raise settings.error("ssm.time_step_rank", f"is not a multiple of {key_heads} key heads")
    if (inner := settings.count("ssm.inner_size")) % value_heads:
        raise settings.error("ssm.inner_size", f"is not a multiple of {value_heads} value heads")
    # For text all sections turn by the same position, so they only matter to images.
    sections = settings.get("rope.dimension_sections", list, [11, 11, 10])
    if len(sections) < 3 or any(type(size) is not int or size < 0 for size in sections):
        raise settings.error("rope.dimension_sections", f"must be 4 counts, got {sections!r:.60}")
    return {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": inner // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "rope_parameters": config["rope_parameters"]
        | {"mrope_section": sections[:3], "mrope_interleaved": True},
    }


def _minicpm(settings: Settings, config: Config) -> Config:
    """The defaults are llama.cpp's, for files from before these keys."""
    return granite_settings(
        settings.number("embedding_scale", 12.0),
        settings.number("residual_scale", 1.4 / config["num_hidden_layers"] ** 0.5),
        settings.number("logit_scale", 256 / config["hidden_size"]),
        config["head_dim"],
    )


def _gemma3(settings: Settings, config: Config) -> Config:
    blocks, window = config["num_hidden_layers"], settings.get("attention.sliding_window", int)
    period = settings.count("attention.sliding_window_pattern", 6)
    width = config["head_dim"]
    if blocks == _GEMMA_27B_BLOCKS:
        width = config["hidden_size"] // config["num_attention_heads"]
    # transformers always scales Gemma's embedding by this.
    scale = config["hidden_size"] ** 0.5
    if abs(settings.number("embedding_scale", scale) / scale - 1) > 1e-6:
        raise settings.error("embedding_scale", f"must be {scale:.6g} for this width")
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10000.0)}
    return {
        "hidden_activation": config["hidden_act"],
        "query_pre_attn_scalar": settings.count("attention.query_pre_attn_scalar", width),
        "final_logit_softcapping": settings.get("final_logit_softcapping", float) or None,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if window and (index + 1) % period else "full_attention"
            for index in range(blocks)
        ],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
    }


def _qwen3_moe(settings: Settings, config: Config) -> Config:
    experts, active = settings.count("expert_count"), settings.count("expert_used_count")
    if active > experts:
        raise settings.error("expert_used_count", f"is more than the {experts} experts")
    usual_width = config["intermediate_size"] // active
    return {
        "num_experts": experts,
        "num_experts_per_tok": active,
        "moe_intermediate_size": settings.count("expert_feed_forward_length", usual_width),
        "norm_topk_prob": settings.get("expert_weights_norm", bool, True),
    }


def _maple(settings: Settings, config: Config) -> Config:
    sliding = settings.flags("attention.sliding_window_pattern", config["num_hidden_layers"])
    rope, experts = config["rope_parameters"], _qwen3_moe(settings, config)
    if not experts["norm_topk_prob"]:
        raise settings.error("expert_weights_norm", "must be true for Maple")
    rope["rope_theta"] = settings.number("rope.freq_base_swa", rope["rope_theta"])
    return experts | {
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in sliding],
        "sliding_window": settings.count("attention.sliding_window"),
        "swiglu_limit": settings.number("swiglu_clamp_exp"),
        "rope_parameters": rope_by_layer_type(rope),
    }


class Architecture(NamedTuple):
    model_type: str
    class_name: str
    activation: str = "silu"
    block_names: Mapping[str, str] = _LLAMA_NAMES
    # The settings that Llama lacks, given those that it has.
    own_settings: Callable[[Settings, Config], Config] | None = None
    interleaves_rope: bool = False
    partial_rope: bool = False
    norms_plus_one: bool = False


ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", interleaves_rope=True),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM"),
    "qwen35": Architecture(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        block_names=_QWEN35_NAMES,
        own_settings=_qwen35,
        partial_rope=True,
        norms_plus_one=True,
    ),
    "qwen3moe": Architecture(
        "qwen3_moe", "Qwen3MoeForCausalLM", block_names=_EXPERT_NAMES, own_settings=_qwen3_moe
    ),
    "maple": Architecture(
        "maple",
        "MapleForCausalLM",
        block_names=_EXPERT_NAMES,
        own_settings=_maple,
        partial_rope=True,
    ),
    "minicpm": Architecture(
        "granite", "GraniteForCausalLM", own_settings=_minicpm, interleaves_rope=True
    ),
    "gemma3": Architecture(
        "gemma3_text",
        "Gemma3ForCausalLM",
        "gelu_pytorch_tanh",
        _GEMMA_NAMES,
        _gemma3,
        norms_plus_one=True,
    ),
    "bitnet": Architecture("bitnet", "BitNetForCausalLM"),
    "bitnet-b1.58": Architecture("bitnet", "BitNetForCausalLM", "relu2"),
    "bitnet-25": Architecture("bitnet", "BitNetForCausalLM", "relu2"),
}
