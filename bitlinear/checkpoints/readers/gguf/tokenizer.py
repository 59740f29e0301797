"""The tokenizer inside a GGUF file.

transformers can build one too, but only from files whose tensor types it knows, and in 5.17 with
the wrong rule for splitting the text of Llama 3 and its relatives.
"""

import warnings
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from bitlinear.checkpoints.storage.gguf_file import GgufFile

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "\u2581"

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon_e")
# How text is cut before merging, by the name in tokenizer.ggml.pre.
_SPLITS = {
    **dict.fromkeys(_LLAMA3_NAMES, (_LLAMA3_WORDS,)),
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), (_GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "starcoder"), (r"\p{N}", _GPT2_WORDS)),
    "qwen2": (_LLAMA3_WORDS.replace("{1,3}", ""),),
}
# BitNet b1.58 2B has Llama 3's tokenizer, and its file does not name the rule.
_SPLIT_OF_ARCHITECTURE = {"bitnet-b1.58": "llama3", "bitnet-25": "llama3", "qwen3": "qwen2"}


def has_tokenizer(file: GgufFile) -> bool:
    kind = file.get("tokenizer.ggml.model", str, "none")
    return kind not in ("none", "no_vocab") and "tokenizer.ggml.tokens" in file.metadata


def build_tokenizer(file: GgufFile) -> Any:
    if not has_tokenizer(file):
        raise ValueError(f"{file.path} has no tokenizer")
    kind = file.get("tokenizer.ggml.model", str)
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"{file.path} has a tokenizer of the unsupported kind {kind!r}")
    try:
        return _build(file, byte_level=kind == "gpt2")
    except Exception as error:
        # The tokenizers library raises a bare Exception for a vocabulary that does not add up.
        raise ValueError(f"the tokenizer in {file.path} is corrupt: {error}") from error


def _build(file: GgufFile, byte_level: bool) -> Any:
    tokens = file.get("tokenizer.ggml.tokens", list)
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens)))}
    special = {}
    for role, name in _SPECIAL_TOKENS.items():
        index = file.get(f"tokenizer.ggml.{name}_token_id", int)
        if index is not None and 0 <= index < len(tokens):
            special[f"{role}_token"] = tokens[index]
    if byte_level:
        split = _split_name(file)
        tokenizer, starts_with_bos = _byte_level(file, vocabulary, split), split in _LLAMA3_NAMES
    else:
        special = {
            f"{role}_token": token
            for role, token in zip(("unk", "bos", "eos"), tokens, strict=False)
        } | special
        tokenizer, starts_with_bos = _sentencepiece(file, vocabulary, special["unk_token"]), True

    kinds = file.get("tokenizer.ggml.token_type", list, [])
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ends = {
        role: special[f"{role}_token"]
        for role, default in (("bos", starts_with_bos), ("eos", False))
        if f"{role}_token" in special
        and file.get(f"tokenizer.ggml.add_{role}_token", bool, default)
    }
    before, after = (["bos"] if "bos" in ends else []), (["eos"] if "eos" in ends else [])
    tokenizer.post_processor = TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[
            {"id": role, "ids": [vocabulary[t]], "tokens": [t]} for role, t in ends.items()
        ],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=file.get("tokenizer.chat_template", str),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **special,
    )


def _split_name(file: GgufFile) -> str:
    name = file.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        name = _SPLIT_OF_ARCHITECTURE.get(file.get("general.architecture", str), name)
    if name not in _SPLITS:
        warnings.warn(
            f"{file.path} splits text by the rule {name!r}, which we don't know. Using GPT-2's, so "
            "some text may be tokenized differently: prefer the original model's tokenizer",
            stacklevel=2,
        )
        return "gpt-2"
    return str(name)


def _byte_level(file: GgufFile, vocabulary: dict[str, int], split: str) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in file.get("tokenizer.ggml.merges", list, [])]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=split in _LLAMA3_NAMES))
    if split == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int], unknown: str) -> Tokenizer:
    scores = file.get("tokenizer.ggml.scores", list)
    ranked = {token: scores[index] if scores else -index for token, index in vocabulary.items()}
    model = BPE(
        vocabulary,
        generate_merges(vocabulary, ranked),
        unk_token=unknown,
        fuse_unk=True,
        byte_fallback=True,
    )
    tokenizer = Tokenizer(model)
    adds_space = file.get("tokenizer.ggml.add_space_prefix", bool, True)
    prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    return tokenizer
