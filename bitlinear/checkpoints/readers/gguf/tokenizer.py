"""The tokenizer inside a GGUF file.

transformers can build one too, but only from files whose tensor types it knows, and in 5.17 with
the wrong rule for splitting the text of Llama 3 and its relatives.
"""

import warnings
from typing import Any, NamedTuple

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
_QWEN2_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")
# Combining marks count as letters.
_QWEN35_WORDS = _QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")
_PUNCTUATION = r"[\p{P}$+<=>^~|`]+"


class _SplitRule(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn
    byte_patterns: tuple[str, ...] = ()  # applied once the text is spelled in bytes
    normalizes: bool = False  # to NFC
    like_llama3: bool = False  # a word in the vocabulary is never split, and text starts with BOS


# How text is cut before merging, by the name in tokenizer.ggml.pre.
_SPLITS = {
    name: rule
    for names, rule in {
        "llama3 llama-v3 llama-bpe": _SplitRule((_LLAMA3_WORDS,), like_llama3=True),
        "dbrx smaug-bpe": _SplitRule((_LLAMA3_WORDS,)),
        "gpt-2 phi-2 olmo mpt": _SplitRule((_GPT2_WORDS,)),
        "smollm starcoder refact command-r": _SplitRule((r"\p{N}", _GPT2_WORDS)),
        "qwen2 deepseek-r1-qwen": _SplitRule((_QWEN2_WORDS,), normalizes=True),
        "stablelm2": _SplitRule((_QWEN2_WORDS,)),
        "qwen35": _SplitRule((_QWEN35_WORDS,), normalizes=True),
        "falcon": _SplitRule((_PUNCTUATION, _GPT2_WORDS, "[0-9][0-9][0-9]")),
        "falcon3 falcon_e": _SplitRule((_PUNCTUATION, _GPT2_WORDS), (r"\p{N}",)),
    }.items()
    for name in names.split()
}
# For files that do not name their rule, such as that of BitNet b1.58 2B.
_SPLIT_OF_ARCHITECTURE = {
    **dict.fromkeys(("bitnet-b1.58", "bitnet-25"), "llama3"),
    **dict.fromkeys(("qwen3", "qwen3moe", "maple"), "qwen2"),
    "qwen35": "qwen35",
}
_UNSUPPORTED = (
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)


def has_tokenizer(file: GgufFile) -> bool:
    kind = file.get("tokenizer.ggml.model", str, "none")
    return kind not in ("none", "no_vocab") and "tokenizer.ggml.tokens" in file.metadata


def build_tokenizer(file: GgufFile) -> Any:
    kind = file.get("tokenizer.ggml.model", str)
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"{file.path} has a tokenizer of the unsupported kind {kind!r}")
    for key in (*_UNSUPPORTED, *["add_space_prefix"] * (kind == "gpt2")):
        if file.metadata.get(f"tokenizer.ggml.{key}"):
            raise ValueError(f"{file.path} sets tokenizer.ggml.{key}, which is not supported")
    rule = _split_rule(file) if kind == "gpt2" else None
    try:
        return _build(file, rule)
    except Exception as error:
        # The tokenizers library raises a bare Exception for a vocabulary that does not add up.
        raise ValueError(f"the tokenizer in {file.path} is corrupt: {error}") from error


def _build(file: GgufFile, rule: _SplitRule | None) -> Any:
    """Byte-level BPE if there is a `rule`, else SentencePiece."""
    tokens = file.get("tokenizer.ggml.tokens", list)
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens)))}
    special = {}
    for role, name in _SPECIAL_TOKENS.items():
        index = file.get(f"tokenizer.ggml.{name}_token_id", int)
        if index is not None and 0 <= index < len(tokens):
            special[f"{role}_token"] = tokens[index]
    if rule is not None:
        tokenizer, starts_with_bos = _byte_level(file, vocabulary, rule), rule.like_llama3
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


def _split_rule(file: GgufFile) -> _SplitRule:
    name = file.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        name = _SPLIT_OF_ARCHITECTURE.get(file.get("general.architecture", str), name)
    if name == "default":
        warnings.warn(
            f"{file.path} does not say how to split text (tokenizer.ggml.pre). Using GPT-2's rule, "
            "so some text may be tokenized differently: prefer the original model's tokenizer",
            stacklevel=2,
        )
        name = "gpt-2"
    if name not in _SPLITS:
        raise ValueError(
            f"{file.path}: tokenizer.ggml.pre is {name!r}, a rule for splitting text that we don't "
            "know. Use the original model's tokenizer"
        )
    return _SPLITS[name]


def _byte_level(file: GgufFile, vocabulary: dict[str, int], rule: _SplitRule) -> Tokenizer:
    def cuts(patterns: tuple[str, ...]) -> list[Any]:
        return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]

    merges = [tuple(merge.split(" ")) for merge in file.get("tokenizer.ggml.merges", list, [])]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=rule.like_llama3))
    if rule.normalizes:
        tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = [*cuts(rule.patterns), to_bytes, *cuts(rule.byte_patterns)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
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
