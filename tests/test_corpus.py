"""Text files as people save them give the same text, or an error that names the cause."""

import codecs
import csv
import gzip
import io
import json
from types import SimpleNamespace

import pytest

from bitlinear.corpus import read_text

LINES = {
    "latin": "Line {} of a café's text.\n",
    "cyrillic": "Привет, это строка номер {}.\n",
    "chinese": "今天天气很好 {} 我们去公园散步吧。\n",
}
SAVED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "bare-le": lambda text: text.encode("utf-16-le"),
    "bare-be": lambda text: text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
}
RECORDS = [f'Привет, "{n}";\tcafé\nand a second line' for n in range(5)]


def read(tmp_path, name, content, most=1 << 30):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_text(tmp_path / name, most)


@pytest.mark.parametrize("count", [40, 4000])
@pytest.mark.parametrize("script", LINES)
@pytest.mark.parametrize("saved", SAVED)
def test_every_encoding_gives_the_same_text(tmp_path, saved, script, count):
    text = "".join(map(LINES[script].format, range(count)))
    assert read(tmp_path, "text", SAVED[saved](text)) == text
    for size in (60, 61, 119):
        assert read_text(tmp_path / "text", size) == text[:size]


def table(delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([("id", "Text"), *enumerate(RECORDS), ("", "")])
    return out.getvalue()


def json_lines(**options):
    return "".join(json.dumps({"id": 7, "text": text}, **options) + "\n" for text in RECORDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines()),
        ("a.JSONL", ("\n" + json_lines(ensure_ascii=False) + "\n").encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(json_lines().encode(), mtime=0)),
        ("a.txt", json_lines()),
        ("a.json", json_lines()),
        ("a.json", json.dumps([{"text": text} for text in RECORDS], indent=2)),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", json.dumps({"text": RECORDS})),
        ("a.csv", table(",").encode("utf-8-sig")),
        ("a.csv", table(";")),
        ("a.tsv", table("\t").encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_records_are_read_by_their_text_field(tmp_path, name, content):
    assert read(tmp_path, name, content) == "\n\n".join(RECORDS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"plain words " * 400 + b"a\0", "NUL"),
        ("a.txt", b"\0" + b"plain words " * 400 + b"a", "NUL"),
        ("a.txt", "Le café était très chaud. ".encode("cp1252") * 40, "not UTF-8"),
        ("a.txt", "今天天气很好".encode("gbk") * 40, "not UTF-8"),
        ("a.txt", b"plain words\n" * 9000 + b"caf\xe9 au lait", "not UTF-8"),
        ("a.txt", "{\\rtf1\\ansi Hello}", "RTF"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0", "LFS"),
        ("a.txt.gz", "not zipped", "cannot be read"),
        ("a.jsonl", '{"text": "a"}\n{"messages": []}\n', "line 2, has no .*'messages'"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2, is not JSON"),
        ("a.jsonl", '{"text": null}', "not a string"),
        ("a.csv", "id,body\n1,words\n", "its fields are 'id', 'body'"),
        ("a.csv", "id,text\n1,words, and more\n", "line 2 has 3 cells"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)


def test_only_the_start_of_a_long_text_is_tokenized():
    tiny_models = pytest.importorskip("tiny_models")
    from bitlinear.checkpoints.inputs import text_batches

    model, tokenizer, lengths = tiny_models.tiny_model("llama"), tiny_models.byte_tokenizer(), []

    class Watched(SimpleNamespace):
        def __call__(self, text, **options):
            lengths.append(len(text))
            return tokenizer(text, **options)

    text = "".join(map(LINES["latin"].format, range(40_000)))
    batches = text_batches(text, "text", model, Watched(model_max_length=512), 2)
    ids = [token for batch in batches for token in batch.kwargs["input_ids"][0].tolist()]
    assert ids == tokenizer(text[:5000])["input_ids"][: len(ids)]
    assert len(batches) == 2 and max(lengths) < 10_000
