"""The text in a user's file: plain, JSON Lines, JSON or a table, gzipped or not."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bitlinear.text import some_of

# A legacy code page can only be guessed at, so such a file is read as UTF-8, and fails.
_WIDE_ENCODINGS = ("utf_16", "utf_16_le", "utf_16_be", "utf_32")
_SAMPLE_BYTES = 1 << 16
# No record may be longer, and plain text is read in pieces of this size at most.
_LONGEST_RECORD = 1 << 26
_FIELD = "text"
# These decode without an error, but what they hold is not the text that their owner sees.
_LOOKALIKES = {
    "{\\rtf": "an RTF document: save it as plain text",
    "%PDF-": "a PDF: extract its text first",
    "version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
}


def read_text(path: Path, most_characters: int) -> str:
    """The start of the text, with plain newlines, and an empty line between records."""
    parts: list[str] = []
    room = most_characters
    try:
        with _open(path) as file:
            for part in _parts(file, path):
                parts.append(part[:room])
                if (room := room - len(part)) <= 0:
                    break
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, csv.Error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    text = "".join(parts)
    if "\0" in text:
        raise ValueError(f"{path} is not text: it holds NUL bytes")
    # Files that were joined keep their byte order marks.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _open(path: Path) -> io.TextIOWrapper:
    from charset_normalizer import from_bytes

    raw: Any = gzip.open(path) if path.suffix.lower() == ".gz" else io.FileIO(path)  # noqa: SIM115
    file = io.BufferedReader(raw, _SAMPLE_BYTES)
    found = from_bytes(_whole_characters(file.peek())).best()
    encoding = found.encoding if found and found.encoding in _WIDE_ENCODINGS else "utf-8"
    return io.TextIOWrapper(file, encoding)


def _whole_characters(sample: bytes) -> bytes:
    """Cut where no UTF is inside a character, since the detector takes the cut for damage."""
    for end in range((len(sample) - 1) // 4 * 4, 0, -4):
        if sample[end] >> 6 != 0b10 and all(byte >> 2 != 0x36 for byte in sample[end - 2 : end]):
            return sample[:end]
    return sample


def _parts(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    lines: Iterator[str]
    lines = (line.lstrip("\ufeff") for line in iter(lambda: file.readline(_LONGEST_RECORD), ""))
    start = list(islice(lines, 1))
    while start and start[-1].isspace() and (line := next(lines, "")):
        start.append(line)
    first, lines = "".join(start).lstrip(), chain(start, lines)
    for signature, what in _LOOKALIKES.items():
        if first.startswith(signature):
            raise ValueError(f"{path} is {what}")
    records: Iterable[tuple[str, Any]]
    if suffix in (".csv", ".tsv"):
        records = _table_rows(lines, first)
    elif suffix in (".jsonl", ".ndjson", ".jsonlines") or _is_json_object(first):
        records = _json_lines(lines, path)
    elif suffix == ".json":
        records = _json_items(lines, path)
    else:
        yield from lines
        return
    for index, (place, record) in enumerate(records):
        yield "\n\n" * bool(index) + _text_of(record, f"{path}, {place},")


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", _parse(line, f"{path}, line {number},")


def _json_items(lines: Iterable[str], path: Path) -> Iterator[tuple[str, Any]]:
    document = io.StringIO()
    for line in lines:
        document.write(line)
        if document.tell() >= _LONGEST_RECORD:
            raise ValueError(f"{path} is over 64 MiB of JSON: save it as JSON Lines")
    items = _parse(document.getvalue(), str(path))
    for number, item in enumerate(items if isinstance(items, list) else [items], 1):
        yield f"item {number}", item


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not JSON: {error}") from None


def _table_rows(lines: Iterable[str], header: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_RECORD))
    delimiter = max(",;\t", key=header.count)
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    names = [name.strip().lower() for name in next(filter(None, rows), [])]
    for row in filter(any, rows):
        if len(row) != len(names):
            raise csv.Error(f"line {rows.line_num} has {len(row)} cells, not {len(names)}")
        yield f"line {rows.line_num}", dict(zip(names, row, strict=True))


def _text_of(record: Any, place: str) -> str:
    if isinstance(record, dict):
        if _FIELD not in record:
            found = some_of([repr(name[:40]) for name in record]) or "none"
            raise ValueError(f'{place} has no "{_FIELD}" field; its fields are {found}')
        record = record[_FIELD]
    texts = record if isinstance(record, list) else [record]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f'{place} holds a "{_FIELD}" that is not a string')
    joined = "\n\n".join(texts)
    joined.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return joined
