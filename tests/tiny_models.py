"""Small transformers models with random weights, and a tokenizer for them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 256

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = {**_SIZES, "intermediate_size": 128, "initializer_range": 0.1}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", {**_COMMON, **_ENCODER, "max_position_embeddings": 64}),
    "gpt2": ("GPT2LMHeadModel", {**_COMMON, **_SIZES, "n_positions": 64}),
    "falcon": ("FalconForCausalLM", {**_COMMON, **_SIZES}),
    "t5": ("T5ForConditionalGeneration", {**_COMMON, **_SIZES, "d_ff": 128, "d_kv": 16}),
    "bert": ("BertModel", {**_COMMON, **_ENCODER, "max_position_embeddings": 64}),
    "vit": ("ViTForImageClassification", {**_ENCODER, "image_size": 16, "patch_size": 4}),
}


def tiny_model(family):
    name, options = _FAMILIES[family]
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**options)).eval()


def token_batch(model, rows=2, length=12):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return dict.fromkeys(names, ids)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
