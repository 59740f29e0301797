import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import bitlinear
from bitlinear.cli import main
from bitlinear.training import loop, memory
from bitlinear.training.latent import LatentLinear
from bitlinear.training.student import Student

tiny_models = pytest.importorskip("tiny_models")

pytestmark = pytest.mark.filterwarnings("ignore:.*ruin")

IDS = torch.randint(3, 256, (40, 16), generator=torch.Generator().manual_seed(0))


def distill(model, data=(IDS,), steps=30, device="cpu", **options):
    return bitlinear.distill(model, data, steps=steps, device=device, progress=False, **options)


def kl(model, original, ids):
    log_q, log_p = (
        each(ids).logits.detach().double().log_softmax(-1) for each in (model, original)
    )
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_calibrated_start_is_closer(family, device):
    original = tiny_models.tiny_model(family)

    def error(calibrate):
        model = copy.deepcopy(original)
        distill(model, steps=3, device=device, calibrate=calibrate)
        return float((model(IDS)[0] - original(IDS)[0]).detach().double().norm())

    assert error(True) < 0.9 * error(False)


def test_the_reported_errors_see_through_the_rotation():
    original = tiny_models.tiny_model("llama")
    model = copy.deepcopy(original)
    for layer in distill(model, steps=2).converted:
        weight = original.get_submodule(layer.name).weight.detach().double()
        trained = model.get_submodule(layer.name).dense_weight(torch.float64)
        error = float((trained - weight).norm() / weight.norm())
        assert layer.error == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_training_beats_the_fit_and_reloads(family, device, tmp_path):
    original = tiny_models.tiny_model(family)
    model, fitted = copy.deepcopy(original), copy.deepcopy(original)
    bitlinear.convert(fitted, 1, 64, rotate=True)
    report = distill(model, None, device=device)
    ids = original.generate(IDS[:8, :1], do_sample=True, top_k=0, min_length=48, max_length=48)
    assert kl(model, original, ids) < 0.9 * kl(fitted, original, ids)
    assert {layer.bases for layer in report.converted} == {1}
    if family == "gpt2" and device.type == "cuda":
        (warning,) = report.warnings
        assert "GPT2LMHeadModel has no fused decoder" in warning
    else:
        assert not report.warnings
    assert report.held_out and "Trained for 30 steps" in str(report)
    model.save_pretrained(tmp_path)
    assert torch.equal(bitlinear.load(tmp_path)(ids).logits, model(ids).logits)


def test_the_report_is_of_the_packed_model():
    original = tiny_models.tiny_model("llama")
    model = copy.deepcopy(original)
    report = distill(model, bases=2, steps=5)
    assert report.history[-1]["kl"] == pytest.approx(kl(model, original, IDS[-2:]), rel=1e-3)


def test_an_encoder_with_padding(device):
    original = tiny_models.tiny_model("bert")
    model, mask = copy.deepcopy(original), torch.arange(16) < torch.arange(40)[:, None] % 12 + 4
    inputs = {"input_ids": IDS, "attention_mask": mask.long()}
    report = distill(model, inputs, embeddings="int8", device=device)
    first, last = (report.history[index]["cosine"] for index in (0, -1))
    assert 1 - last < 0.7 * (1 - first)
    assert model.embeddings.word_embeddings.codes.dtype == torch.int8


def test_an_encoders_report_is_of_the_reloaded_model(tmp_path):
    original = tiny_models.tiny_model("bert")
    model = copy.deepcopy(original)
    report = distill(model, steps=8)
    model.save_pretrained(tmp_path)
    vectors = (each(IDS[-2:])[0].double().mean(1) for each in (bitlinear.load(tmp_path), original))
    error = 1 - torch.cosine_similarity(*vectors).mean().item()
    assert 1 - report.history[-1]["cosine"] == pytest.approx(error, rel=0.01, abs=1e-6)


def shared_bias():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    model[2].bias = model[0].bias
    return model


def reads_its_layers_weights():
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)


@pytest.mark.parametrize("build", [shared_bias, reads_its_layers_weights])
def test_a_model_gets_the_biases_that_its_student_had(build, device, monkeypatch):
    model, x, wanted = build().eval(), 2 + torch.randn(4, 8, 64), []
    move_into = Student.move_into

    def run_and_move(self, model):
        wanted.append(self.model(x.to(device)).cpu())
        return move_into(self, model)

    monkeypatch.setattr(Student, "move_into", run_and_move)
    distill(model, [x], steps=3, device=device)
    with torch.no_grad():
        torch.testing.assert_close(model(x), wanted[0], rtol=1e-4, atol=1e-4)


def test_a_failure_after_the_training_leaves_the_model_unchanged(monkeypatch):
    def out_of_memory(_):
        raise torch.OutOfMemoryError

    model = tiny_models.tiny_model("bert")
    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(LatentLinear, "bias", property(out_of_memory))
    with pytest.raises(torch.OutOfMemoryError):
        distill(model, steps=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize(("home", "place"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_the_model_stays_on_its_device(family, home, place):
    original = tiny_models.tiny_model(family).to(home)
    model, fitted = copy.deepcopy(original), copy.deepcopy(original)
    bitlinear.convert(fitted, 1, 64, rotate=True)
    distill(model, device=place)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {home}
    with torch.no_grad():
        trained, plain, wanted = (each(IDS.to(home))[0] for each in (model, fitted, original))
    assert (trained - wanted).norm() < (plain - wanted).norm()


def test_a_cpus_batches_grow_up_to_a_limit(monkeypatch):
    sizes = []

    def step(self, batch, share, ranks):
        sizes.append(batch.args[0].numel())
        return torch.zeros(())

    monkeypatch.setattr(loop, "_STEPS_OF_FIRST_BATCH", 1)
    monkeypatch.setattr(Student, "step", step)
    distill(tiny_models.tiny_model("llama"), IDS.repeat(10, 1), steps=20)
    assert sizes == sorted(sizes) and (sizes[0], sizes[-1]) == (1024, 4096)


def test_a_plain_torch_model_within_its_time():
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    with torch.no_grad():
        report = distill(model, [*torch.randn(20, 32, 64)], steps=None, minutes=0.02)
    assert report.history[-1]["seconds"] > 1.0 and report.history[-1]["steps"] >= 1
    assert isinstance(model[0], bitlinear.BitLinear)


def test_compiling_uses_up_time_but_none_of_the_schedule(monkeypatch):
    step, shares, seconds = Student.step, [], []

    def compiles_once(self, batch, share, ranks):
        shares.append(share)
        seconds.append(30 if len(shares) == 3 else 1)
        if seconds[-1] > 1:
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        return step(self, batch, share, ranks)

    monkeypatch.setattr(Student, "step", compiles_once)
    monkeypatch.setattr(loop.Training, "_elapsed", lambda self: sum(seconds))
    distill(tiny_models.tiny_model("llama"), steps=None, minutes=1)
    assert sum(seconds) == 60 and shares[-1] > 0.95
    assert torch.tensor(shares).diff().max() < 0.04


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("calibrate", [False, True])
def test_a_killed_run_goes_on_to_the_same_model(family, calibrate, tmp_path, monkeypatch):
    options = {"steps": 6, "calibrate": calibrate}
    whole = tiny_models.tiny_model(family)
    resumed, before = copy.deepcopy(whole), whole(IDS)[0]
    distill(whole, **options)

    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(loop, "_OVERHEAD", 0)
    step, shares = Student.step, []

    def dies_once(self, batch, share, ranks):
        shares.append(round(6 * share))
        if len(shares) == 4:
            raise KeyboardInterrupt
        return step(self, batch, share, ranks)

    monkeypatch.setattr(Student, "step", dies_once)
    with pytest.raises(KeyboardInterrupt):
        distill(resumed, resume=tmp_path / "state", **options)
    assert torch.equal(resumed(IDS)[0], before)
    with pytest.raises(ValueError, match="another model, other data"):
        distill(resumed, [IDS + 0, IDS], resume=tmp_path / "state", **options)
    distill(resumed, resume=tmp_path / "state", **options)
    assert shares == [0, 1, 2, 3, 3, 4, 5]
    assert torch.equal(resumed(IDS)[0], whole(IDS)[0])


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"data": None}, "needs data"),
        ("llama", {"bases": 3}, "1 or 2 bases"),
        ("llama", {"minutes": float("nan")}, "minutes"),
        ("llama", {"learning_rate": 0}, "learning_rate"),
        ("llama", {"group_size": "matrix"}, "matrix"),
        ("llama", {"embeddings": "int4"}, "embeddings"),
        ("llama", {"resume": __file__}, "not the state of a distillation"),
    ],
)
def test_bad_requests(family, options, message):
    with pytest.raises(ValueError, match=message):
        distill(tiny_models.tiny_model(family), **options)


def test_too_little_memory_is_said_up_front(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1 << 20)
    monkeypatch.setattr(Student, "__init__", None)
    with pytest.raises(MemoryError, match=r"needs about .* GB on cpu"):
        distill(tiny_models.tiny_model("llama"))


@pytest.mark.parametrize(("start", "gain"), [("", 0.7), ("--calibrate", 1.0)])
def test_two_ranks_train_as_one_does(start, gain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = tiny_models.tiny_model("llama")
    original.save_pretrained("source")
    tiny_models.byte_tokenizer().save_pretrained("source")
    (tmp_path / "text.txt").write_text("".join(f"Line {n} of a text.\n" for n in range(200)))
    options = f"{start} --data text.txt --steps 12 --device cpu --json"
    assert main(f"distill source one {options} one.json".split()) == 0
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{launch} -m bitlinear distill source two {options} two.json"
    subprocess.run([sys.executable, *command.split()], check=True)

    one, two = (json.loads((tmp_path / f"{n}.json").read_text())["history"] for n in ("one", "two"))
    assert one[-1]["kl"] < gain * one[0]["kl"] and one[-1]["tokens"] == two[-1]["tokens"]
    assert two[-1]["kl"] == pytest.approx(one[-1]["kl"], rel=0.03)
    first, second = bitlinear.load("one"), bitlinear.load("two")
    assert kl(second, first, IDS) < 0.05 * kl(first, original, IDS)
    assert bitlinear.load_tokenizer("two") and not [*tmp_path.glob("*.distilling")]
