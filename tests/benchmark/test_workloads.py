import json
import sys

import pytest
from reference import random_case
from torch import nn

import bitlinear
from bitlinear.benchmark import workloads
from bitlinear.benchmark.workloads import LayerFormat, Shape


@pytest.mark.parametrize(
    ("text", "format"),
    [("b1", (1, "row", "float")), ("b1-int8", (1, "row", "int8")), ("b3g64", (3, 64, "float"))],
)
def test_format_names(text, format):
    assert LayerFormat.parse(text) == format and str(LayerFormat(*format)) == text


def test_a_preset_needs_no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    shapes = {str(shape): count for shape, count in workloads.model_shapes("bitnet-2b").items()}
    assert shapes == {"2560x2560": 60, "640x2560": 60, "6912x2560": 60, "2560x6912": 30}
    with pytest.raises(ImportError, match=r"pip install .transformers"):
        workloads.model_shapes(str(workloads.presets()["bitnet-2b"]))


@pytest.mark.parametrize(("name", "billions"), [("bitnet-2b", 2.41), ("llama-8b", 8.03)])
def test_presets_are_the_models_that_transformers_builds(name, billions):
    pytest.importorskip("transformers")
    folder = workloads.presets()[name]
    shapes = workloads.model_shapes(name)
    assert workloads.model_shapes(str(folder)) == shapes
    config = json.loads((folder / "config.json").read_text())
    tables = config["vocab_size"] * config["hidden_size"] * (2 - config["tie_word_embeddings"])
    linears = sum(shape.weights * count for shape, count in shapes.items())
    assert round((linears + tables) / 1e9, 2) == billions


def test_transposed_layers_are_listed_as_out_by_in(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_inner=100).save_pretrained(tmp_path)
    expected = [Shape(192, 64), Shape(64, 64), Shape(100, 64), Shape(64, 100)]
    assert workloads.model_shapes(str(tmp_path)) == dict.fromkeys(expected, 2)


def test_a_packed_checkpoint_lists_its_own_layers(tmp_path):
    model = nn.Sequential(random_case(9, 70).layer(), nn.Linear(9, 3))
    bitlinear.save(model, tmp_path / "packed")
    assert workloads.model_shapes(str(tmp_path / "packed")) == {Shape(9, 70): 1}


def test_presets_are_found_inside_an_installed_package(tmp_path, monkeypatch):
    folder = tmp_path / "bitlinear" / "presets" / "tiny"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    monkeypatch.setattr(workloads, "__file__", str(tmp_path / "bitlinear/benchmark/workloads.py"))
    assert workloads.presets() == {"tiny": folder}
