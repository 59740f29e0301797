"""Every example in the README and the docs runs. Tiny models stand in for those that it names."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from checkpoint_fixtures import packed_layers, tiny_model, write_bitnet
from examples import ROOT, commands, fenced, run_python
from safetensors.torch import load_file, save_file

from bitlinear.benchmark import timing, workloads
from bitlinear.checkpoints.storage.manifest import Manifest
from bitlinear.cli import main
from bitlinear.training.loop import Training

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")

pytestmark = pytest.mark.filterwarnings("ignore::bitlinear.SlowGenerationWarning", "ignore:.*ruin")

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
TEXT = "".join(f"Line {n} of a text.\n" for n in range(900))


def language_model(kind="Llama", positions=512):
    return tiny_model(kind, vocab_size=tiny_models.VOCABULARY, max_position_embeddings=positions)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder that exists is taken before the hub id of the same name."""
    folder = tmp_path_factory.mktemp("stand-ins")
    torch.manual_seed(0)
    models = {
        "float-model": language_model(),
        "HuggingFaceTB/SmolLM2-135M": language_model(positions=64),
        "HuggingFaceTB/SmolLM2-135M-Instruct": language_model(),
        "openai-community/gpt2": tiny_models.tiny_model("gpt2"),
        "sentence-transformers/all-MiniLM-L6-v2": tiny_models.tiny_model("bert"),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    ternary = write_bitnet(folder / "microsoft/bitnet-b1.58-2B-4T", language_model("BitNet"))
    embedder = write_bitnet(folder / "microsoft/bitnet-embedding-0.6b", language_model("Qwen3"))
    for name in [*models, ternary, embedder]:
        tiny_models.byte_tokenizer().save_pretrained(folder / name)
    for name, source in (
        ("packed", "float-model"),
        ("models/smollm2", "HuggingFaceTB/SmolLM2-135M"),
    ):
        assert main(["pack", str(folder / source), str(folder / name)]) == 0
    tiny_models.tiny_model("vit").save_pretrained(folder / "google/vit-base-patch16-224")
    save_file({"pixel_values": torch.randn(4, 3, 16, 16)}, folder / "images.safetensors")
    for page in PAGES:
        for name in re.findall(r"[\w-]+\.txt", (ROOT / page).read_text("utf-8")):
            (folder / name).write_text(TEXT[:400])
    return folder


@pytest.fixture
def workplace(stand_ins, tmp_path, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # Minutes of training pass in a step or two.
    monkeypatch.setattr("bitlinear.training.distillation._SAMPLING_SHARE", 0)
    monkeypatch.setattr(Training, "_elapsed", lambda self: 200.0 * self.done.steps)
    return tmp_path


@pytest.fixture
def short_benchmarks(tmp_path, monkeypatch):
    presets = {name: tmp_path / "presets" / name for name in workloads.presets()}
    for folder in presets.values():
        language_model("BitNet", positions=4096).config.save_pretrained(folder)
    monkeypatch.setattr(workloads, "presets", lambda: presets)
    monkeypatch.setattr(workloads.Shape, "parse", lambda text: workloads.Shape(128, 128))
    monkeypatch.setattr(timing, "last_level_cache_bytes", lambda: 1 << 14)
    monkeypatch.setattr(timing.WallClock, "_MIN_SECONDS", 0.0)
    monkeypatch.setattr(timing.WallClock, "_MIN_CALLS", 1)
    for margin in ("bandwidth_margin", "compute_margin"):
        monkeypatch.setattr(timing.WallClock, margin, 1e6)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(page, workplace, short_benchmarks):
    for arguments in commands(page):
        if arguments[0] == "pack":
            shutil.rmtree(arguments[2], ignore_errors=True)
        assert main(arguments) == 0, arguments


# For each page with Python: what its examples take as given, and what must hold after them.
PYTHON = {
    "README.md": (dict, lambda checks, **_: len(checks) == 2),
    "docs/layers.md": (dict, lambda checks, **_: [check.name for check in checks] == ["0"]),
    "docs/checkpoints.md": (
        dict,
        lambda model, net, **_: [len(packed_layers(each)) for each in (model, net)] == [6, 2],
    ),
    "docs/formats.md": (
        dict,
        lambda packed, vectors, **_: (
            packed.unpack().tolist() == [[0.75, 0, 0, 0]] and vectors.shape == (2, 64)
        ),
    ),
    "docs/converting.md": (
        lambda: {"text": TEXT},
        lambda report, **_: 5 < report.bits_per_weight <= 5.5,
    ),
    "docs/comparing.md": (
        lambda: {
            "images": torch.ones(2, 3, 4, 4),
            "processor": lambda images, return_tensors: {"pixel_values": images},
        },
        lambda images, **_: load_file("images.safetensors")["pixel_values"].equal(images),
    ),
    "docs/distilling.md": (dict, lambda report, **_: report.history[-1]["steps"] > 0),
    "docs/generation.md": (dict, lambda ids, batch, **_: ids.numel() > batch.input_ids.numel()),
}


@pytest.mark.parametrize("page", PYTHON)
def test_the_python_runs(page, workplace):
    given, holds = PYTHON[page]
    assert holds(**run_python(page, **given()))


def test_no_page_is_left_out():
    with_python = set(filter(partial(fenced, language="python"), PAGES))
    assert with_python == {
        *PYTHON,
        "docs/parallel.md",
        "docs/integrations.md",
    }  # run in their folders


def test_the_documented_config_is_what_we_write():
    (example,) = fenced("docs/checkpoints.md", "json")
    config = json.loads(example)["quantization_config"]
    assert Manifest.from_json(config).to_json() == config


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", (ROOT / page).read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.is_file(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
