"""Tiny packed models in every format, for the vLLM plugin."""

import torch
import transformers

import bitlinear

SIZES = {
    "vocab_size": 300,  # which vLLM rounds up
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.06,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 128,
}
# Every projection differs from its neighbour in a fused layer, and one of them stays in floats.
MIXED = {
    "skip": ["layers.0.self_attn.k_proj", "layers.1.mlp.gate_proj", "layers.1.mlp.down_proj"],
    "overrides": {
        "q_proj": {"bases": 4, "group_size": "row"},
        "layers.1.self_attn.k_proj": {"bases": 4, "group_size": "matrix"},
        "v_proj": {"bases": 2, "group_size": 128},
        "up_proj": {"bases": 1},
    },
}
# name: model type, its settings, and convert's options
CASES = {
    "mixed": ("qwen2", {"num_key_value_heads": 1}, MIXED),
    "rotated": ("llama", {"tie_word_embeddings": True}, {"rotate": 128, "embeddings": "int8"}),
    "untied": ("mistral", {}, {"bases": 1, "embeddings": "int8"}),
    "packed head": ("qwen3", {}, {"include": "lm_head"}),
    "fused on disk": ("phi3", {}, {}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}, {}),
    "gemma": ("gemma3_text", {"query_pre_attn_scalar": 64}, {"embeddings": "int8"}),
    "gpt2": ("gpt2", {"head_dim": None}, {}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
        {"include": "experts"},
    ),
    "delta net": (
        "qwen3_5_text",
        DELTA_NET | {"tie_word_embeddings": True},
        {"rotate": 128, "embeddings": "int8", "skip": ["in_proj_a", "in_proj_b"]},
    ),
    "int8 activations": ("llama", {}, {"rotate": 128, "activations": "int8"}),
}


def float_model(model_type, **settings):
    fields = {name: value for name, value in (SIZES | settings).items() if value is not None}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(0, 0.1)
    return model


def packed_model(case):
    model_type, settings, options = CASES[case]
    model, options = float_model(model_type, **settings), dict(options)
    block_size = options.pop("rotate", None)
    bitlinear.convert(model, **options)
    if block_size:  # by hand, since convert's blocks are too wide for two ranks to share
        signs = torch.randint(2, (4096,)) * 2 - 1
        for layer in model.modules():
            if isinstance(layer, bitlinear.packed_module.PackedModule):
                width = layer.in_features
                layer.input_transform = bitlinear.Hadamard(width, block_size, signs[:width])
        model.tie_weights()
    return model


def bytes_held(model):
    tensors = [*model.parameters(), *(b for n, b in model.named_buffers() if "rotary" not in n)]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def layer_outputs(model, inputs):
    """On each rank: the outputs of the first block's layers, whole, given whole inputs."""
    from vllm.distributed import tensor_model_parallel_all_gather as gathered

    outputs = {}
    for name, x in inputs.items():
        layer = model.model.layers[0].get_submodule(name)
        by_rows = hasattr(layer, "reduce_results")
        y = layer(x.chunk(layer.tp_size, dim=-1)[layer.tp_rank].contiguous() if by_rows else x)
        y = y[0] if layer.return_bias else y
        parts = y.split(layer.output_partition_sizes, dim=-1)
        y = y if by_rows else torch.cat([gathered(part.contiguous()) for part in parts], dim=-1)
        outputs[name] = y.tolist()
    return outputs
