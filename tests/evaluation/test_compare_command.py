import json
import math
import shutil
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import bitlinear
from bitlinear.cli import main
from bitlinear.evaluation import page
from bitlinear.evaluation.accuracy import Accuracy
from bitlinear.evaluation.latency import Latency
from bitlinear.evaluation.results import Comparison, LayerError, Result

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")

TEXT = "".join(f"Line {n} of a café's text.\n" for n in range(40))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    torch.manual_seed(0)
    for family in ("llama", "gpt2", "bert", "vit", "t5"):
        tiny_models.tiny_model(family).save_pretrained(folder / family)
        if family != "vit":
            tiny_models.byte_tokenizer().save_pretrained(folder / family)
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


@pytest.fixture
def compare(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)

    def run(line):
        report = tmp_path / "report.json"
        usual = ["--json", str(report), "--windows", "3", "--max-new-tokens", "4"]
        assert main(["compare", "--device", "cpu", *line.split(), *usual]) == 0
        return {result["name"]: result for result in json.loads(report.read_text())["results"]}

    return run


@torch.no_grad()
def test_the_figures_match_an_independent_calculation(compare, folder, capsys):
    assert main(["pack", "llama", "packed", "--device", "cpu"]) == 0
    results = compare("llama packed --setting default --text text.txt")
    assert list(results) == ["original", "int4", "Q8_0", "Q5_1", "packed", "default"]

    original = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")
    ids = torch.tensor(tiny_models.byte_tokenizer()(TEXT).input_ids[: 3 * 64]).view(3, 64)
    outputs = [model(ids, labels=ids) for model in (original, bitlinear.load(folder / "packed"))]
    log_p, log_q = (out.logits[:, :-1].double().log_softmax(-1).flatten(0, 1) for out in outputs)
    kl = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
    agreement = (log_p.argmax(1) == log_q.argmax(1)).double().mean()
    assert results["original"]["perplexity"] == pytest.approx(math.exp(outputs[0].loss), rel=1e-4)
    assert (results["original"]["kl"], results["original"]["top1"]) == (0, 1)
    for result in (results["packed"], results["default"]):
        assert result["perplexity"] == pytest.approx(math.exp(outputs[1].loss), rel=1e-4)
        assert result["kl"] == pytest.approx(float(kl), rel=1e-3)
        assert result["top1"] == pytest.approx(float(agreement))
        assert result["bits_per_weight"] == 6.75
        on_disk = (folder / "packed" / "model.safetensors").stat().st_size
        assert 0.95 * on_disk < result["file_bytes"] <= on_disk
        assert result["prefill_ms"] > 0 and result["decode_ms"] > 0
        assert result["worst_layers"][0]["error"] == max(x["error"] for x in result["layers"])
    assert results["int4"]["bits_per_weight"] == 4.5
    assert results["int4"]["decode_ms"] > 0
    assert results["int4"]["kl"] > results["packed"]["kl"]
    assert "perplexity" in capsys.readouterr().out


@torch.no_grad()
def test_the_gguf_baselines_match_the_gguf_package(compare, folder):
    gguf = pytest.importorskip("gguf")
    result = compare("llama --text text.txt")["Q5_1"]
    model, size = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama"), 0
    for name, weight in model.named_parameters():
        kind = "F32" if weight.dim() == 1 else "Q5_1" if "proj" in name else "Q8_0"
        blocks = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind])
        weight.copy_(torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])))
        size += blocks.nbytes
    ids = torch.tensor(tiny_models.byte_tokenizer()(TEXT).input_ids[: 3 * 64]).view(3, 64)
    assert result["perplexity"] == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-5)
    assert (result["file_bytes"], result["bits_per_weight"]) == (size, 6)


def test_a_rotated_setting_with_int8_embeddings_is_what_pack_writes(compare):
    assert main(["pack", "llama", "rotated", "--rotate", "--embeddings", "int8"]) == 0
    line = "llama rotated --setting rotate,embeddings=int8 --setting default --text text.txt"
    original, stored, converted, plain = compare(f"{line} --no-int4").values()
    for figure in ("kl", "bits_per_weight", "memory_bytes"):
        assert stored[figure] == pytest.approx(converted[figure], rel=1e-3)
    assert max(layer["error"] for layer in stored["layers"]) < 0.1
    assert stored["file_bytes"] < plain["file_bytes"] < original["file_bytes"]
    assert min(result["tokens_per_second"] for result in (original, stored, plain)) > 0
    assert compare("rotated")["packed"]["kl"] < 1e-6


def test_several_settings_without_any_text(compare, tmp_path, device):
    html = tmp_path / "page.html"
    results = compare(
        f"gpt2 --setting bases=2,group-size=row --bits 5 --html {html} --device {device}"
    )
    assert list(results) == [
        "original",
        "int4",
        "int4, calibrated",
        "Q8_0",
        "Q5_1",
        "2 bases, row scales",
        "5 bits",
    ]
    assert "ruin" in results["2 bases, row scales"]["notes"][0]
    assert results["5 bits"]["bits_per_weight"] <= 5
    assert all(result["kl"] < 0.01 for result in results.values())
    assert html.read_text().count("<svg") == 4


def test_a_ternary_source_is_compared_with_its_dense_form(compare, folder):
    model = tiny_models.tiny_model("llama")
    bitlinear.convert(model, activations="int8")
    bitlinear.save(model, folder / "ternary")
    results = compare("ternary")
    assert list(results) == ["original", "packed"]
    assert results["packed"]["kl"] < 1e-4 and not results["packed"]["worst_layers"]
    assert results["packed"]["memory_bytes"] < results["original"]["memory_bytes"]


def test_models_that_are_not_causal(compare, folder):
    save_file({"pixel_values": torch.randn(6, 3, 16, 16)}, folder / "images.safetensors")
    images = compare("vit --inputs images.safetensors --calibration images.safetensors")
    assert images["calibrated"]["kl"] < images["default"]["kl"]
    assert images["default"]["perplexity"] is None and images["default"]["forward_ms"] > 0
    encoder = compare("bert --no-int4")["default"]
    assert 0 < encoder["output_error"] < 0.2 and 0.98 < encoder["cosine"] < 1
    assert encoder["kl"] is None
    assert compare("t5 --text text.txt --no-int4")["default"]["kl"] > 0


def test_pack_with_a_budget_saves_its_choices(compare, folder):
    options = "--bits 5.5 --calibration text.txt --layer layers.0.mlp.up_proj=4:row"
    assert main(["pack", "llama", "budget", *options.split()]) == 0
    model = bitlinear.load(folder / "budget")
    chosen = model.model.layers[0].mlp.up_proj.packed
    assert (chosen.bases, chosen.group_size) == (4, "row")
    assert (
        5.3 < compare("llama budget --text text.txt --no-int4")["budget"]["bits_per_weight"] <= 5.5
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama --text short.txt", "short.txt is too short: it has 3 tokens"),
        ("llama --text text.txt --calibration short.txt", "too short"),
        ("llama --text latin.txt", "not UTF-8 or UTF-16"),
        ("vit", "give its pixel_values"),
        ("vit --text text.txt", "takes pixel_values, not text"),
        ("vit --inputs misnamed.safetensors", "named as the arguments"),
        ("llama --inputs ids.safetensors", "outside the model's vocabulary"),
        ("bert --bits 5", "needs calibration data"),
        ("llama gpt2 --text text.txt", "ordinary float model"),
        ("bare --text text.txt", "no tokenizer"),
    ],
)
def test_bad_input_gets_a_clear_error(folder, monkeypatch, capsys, line, message):
    monkeypatch.chdir(folder)
    (folder / "short.txt").write_text("abc")
    (folder / "latin.txt").write_text(TEXT, encoding="latin-1")
    save_file({"images": torch.ones(1, 3)}, folder / "misnamed.safetensors")
    save_file({"input_ids": torch.full((1, 8), 999)}, folder / "ids.safetensors")
    ignored = shutil.ignore_patterns("tokenizer*")
    shutil.copytree(folder / "llama", folder / "bare", ignore=ignored, dirs_exist_ok=True)
    assert main(["compare", *line.split()]) == 1
    assert message in capsys.readouterr().err


def hostile_comparison(text):
    def result(kind, kl):
        layers = [LayerError(text, text, 0.1)]
        measured = Accuracy(math.exp(kl), kl, 1), Latency(1, 2)
        return Result(text, kind, 4, 10**6, 10**6, *measured, text, None, layers, [text])

    results = [result("original", 0), result("int4", 1e-3), result("bitlinear", math.nan)]
    return Comparison(text, {"tested on": text}, text, results)


def test_names_and_generated_text_stay_text_and_the_page_loads_nothing():
    class Tags(HTMLParser):
        def __init__(self, html):
            super().__init__()
            self.tags, self.text = [], ""
            self.feed(html)

        def handle_starttag(self, tag, attributes):
            self.tags.append((tag, [name for name, _ in attributes]))

        def handle_data(self, data):
            self.text += data

    markup = '</title></svg></td>"><script>alert(1)</script><img src=x onerror=y>&amp;'
    parsed, harmless = (Tags(page.render(hostile_comparison(text))) for text in (markup, "plain"))
    assert parsed.tags == harmless.tags
    assert parsed.text == harmless.text.replace("plain", markup)
    assert not any({"src", "href"} & {*names} or tag == "script" for tag, names in parsed.tags)


def test_the_table_spells_out_control_characters_and_the_json_is_strict():
    comparison = hostile_comparison("\x1b[2J\r")
    assert "\x1b" not in str(comparison) and "\\x1b[2J" in str(comparison)
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["results"][2]["kl"] is None
