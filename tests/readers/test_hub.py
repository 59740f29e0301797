"""Hub ids, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from checkpoint_fixtures import command, make_ternary, tiny_model, write_gguf
from published import assert_opens_as, transformers, wide
from test_rotated_safetensors import write_rotated
from tokenizers import Tokenizer, models

import bitlinear

client = pytest.importorskip("huggingface_hub")

REPO, COMMIT = "someone/model", "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, root = urlsplit(self.path), self.server.root
        path = unquote(url.path)
        if found := re.fullmatch(f"/{REPO}/resolve/\\w+/(.+)", path):
            return self.send_file(found[1])
        if found := re.fullmatch(f"/api/models/{REPO}/tree/\\w+/?(.*)", path):
            is_deep = parse_qs(url.query).get("recursive", [""])[0].lower() in ("true", "1")
            listed = (root / found[1]).glob("**/*" if is_deep else "*")
            return self.send(200, json.dumps(list(map(self.entry, listed))).encode())
        if re.fullmatch(f"/api/models/{REPO}(/revision/\\w+)?", path):
            names = [{"rfilename": self.entry(p)["path"]} for p in root.rglob("*") if p.is_file()]
            return self.send(
                200, json.dumps({"id": REPO, "sha": COMMIT, "siblings": names}).encode()
            )
        return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        paths = [self.server.root / name for name in form["paths"]]
        self.send(200, json.dumps([self.entry(p) for p in paths if p.exists()]).encode())

    def entry(self, path):
        name = path.relative_to(self.server.root).as_posix()
        kind = "file" if path.is_file() else "directory"
        oid = hashlib.sha1(name.encode()).hexdigest()
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": oid}

    def send_file(self, name):
        path = self.server.root / name
        if not path.is_file():
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        content, status = path.read_bytes(), 200
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content, status = content[int(span[1]) : int(span[2]) + 1], 206
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(content)
        return self.send(status, content, {"ETag": f'"{self.entry(path)["oid"]}"'})

    def send(self, status, content, headers=()):
        self.send_response(status)
        fields = {"Content-Length": len(content), "X-Repo-Commit": COMMIT, **dict(headers)}
        for key, value in fields.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`root` holds the repository's files, and `sent` the bytes served of each."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.sent = tmp_path / "repository", {}
    server.root.mkdir()
    server.go_offline = lambda: monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    endpoint, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1", f"the client went to {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(client.hf_api.api, "endpoint", endpoint)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(client.constants, name, value)
    monkeypatch.chdir(tmp_path)
    client.HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    client.HfFileSystem.clear_instance_cache()


def publish_gguf(path):
    model = make_ternary(tiny_model(vocab_size=8000))
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    path.parent.mkdir(exist_ok=True)
    write_gguf(path, model, "llama", "Q2_0", metadata=metadata)
    return model


def publish_folder(folder):
    model = write_rotated(folder, wide("Llama"))
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "ab": 2}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


SOURCES = [
    (publish_gguf, "m.gguf", ""),
    (publish_gguf, "small/m.gguf", "/small"),
    (publish_gguf, "small/m.gguf", "/small/m.gguf"),
    (publish_folder, "", "@main"),
    (publish_folder, "sizes/small", "/sizes/small/"),
    (publish_folder, "small", "/small/model.safetensors"),
]


@pytest.mark.parametrize(("publish", "place", "suffix"), SOURCES)
def test_what_was_downloaded_opens_offline(hub, publish, place, suffix):
    model = publish(hub.root / place)
    (hub.root / "large").mkdir()
    (hub.root / "large" / "model.safetensors").write_bytes(b"another model")
    assert_opens_as(REPO + suffix, model)
    assert not any(name.startswith("large") for name in hub.sent)
    hub.go_offline()
    assert_opens_as(REPO + suffix, model)
    assert bitlinear.load_tokenizer(REPO + suffix)("ab").input_ids == [2]
    assert command("inspect", REPO + suffix) == 0


@pytest.mark.parametrize(("publish", "place", "suffix"), SOURCES)
def test_a_tokenizer_comes_without_the_weights(hub, publish, place, suffix):
    publish(hub.root / place)
    assert bitlinear.load_tokenizer(REPO + suffix)("ab").input_ids == [2]
    for name, size in hub.sent.items():
        assert not name.endswith(".safetensors")
        assert not name.endswith(".gguf") or size < (hub.root / name).stat().st_size / 3


def test_inspect_reads_a_subfolders_headers_and_rotation(hub, capsys):
    publish_folder(hub.root / "small")
    assert command("inspect", f"{REPO}/small") == 0
    assert "hadamard" in capsys.readouterr().out.lower()


def test_what_is_not_there_is_named(hub):
    publish_gguf(hub.root / "m.gguf")
    for source in (f"{REPO}/absent", f"{REPO}/absent.gguf", "someone/else"):
        with pytest.raises(FileNotFoundError, match=f"{source} is not a local path"):
            bitlinear.load(source)
    with pytest.raises(FileNotFoundError, match="repository/absent/deeper does not exist"):
        bitlinear.load("repository/absent/deeper")
    hub.go_offline()
    with pytest.raises(FileNotFoundError, match=rf"{REPO} is not a local path.*(?i:offline)"):
        bitlinear.load(REPO)
