"""A screened head keeps every logit that sampling could choose."""

import pytest
import torch
from tiny_decoders import tiny_model

import bitlinear
from bitlinear.backends.cuda.decoder import head
from bitlinear.backends.cuda.decoder.head import Screen, ScreenedHead


def check_screen(target, weight, x, keep, marks=None):
    """Returns the share of the logits that were computed."""
    screened = ScreenedHead(weight, target.gpu)
    screened.refresh()
    count = torch.tensor(keep, dtype=torch.int32, device=target.device)
    logits = screened.logits(x, Screen(count, marks))
    exact = x.double() @ weight.double().T
    marked = torch.zeros_like(exact, dtype=torch.bool) if marks is None else marks != 0
    rounded = exact.to(x.dtype)
    least = rounded.masked_fill(marked, -torch.inf).topk(keep).values[:, -1:]
    computed = logits > -torch.inf
    assert computed[marked | (rounded >= least)].all()
    sizes = x.double().norm(dim=1, keepdim=True) * weight.double().norm(dim=1)
    allowed = exact.abs() * torch.finfo(x.dtype).eps + 1e-6 * sizes + 1e-7
    assert ((logits - exact).abs() <= allowed)[computed].all()
    return computed.float().mean()


def test_keeps_the_largest_and_the_marked(target):
    weight = torch.randn(1203, 320, device=target.device).bfloat16() / 50
    weight[[5, 900]] = weight[77].clone()  # a tie
    x = torch.randn(11, 320, device=target.device).bfloat16()
    x[0] = 9 * weight[77]
    marks = (torch.rand(11, 1203, device=target.device) < 0.02).int()
    marks[1] = (x[1].float() @ weight.float().T > 0.5).int()  # all the likely tokens
    assert check_screen(target, weight, x, 2, marks) < 0.1
    assert check_screen(target, weight, x, 1203) == 1


def test_the_bound_holds_where_rounding_errors_all_point_one_way(target):
    """The copy rounds row 3 down and row 40 up, so that they trade places."""
    weight = torch.zeros(64, 64, device=target.device)
    weight[:, ::32] = 127
    weight[3, 1:32], weight[40, 1:32], weight[40, 1:4] = 0.49, 0.51, 0
    x = torch.ones(1, 64, device=target.device)
    x[0, ::32] = 0
    check_screen(target, weight.half(), x.half(), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "keep"), [(1, 1), (1, 50), (3, 20), (16, 1)])
def test_a_full_size_head_computes_few_logits(real, rows, keep):
    weight = torch.randn(128256, 2560, device=real.device, dtype=torch.bfloat16) / 50
    x = torch.randn(rows, 2560, device=real.device, dtype=torch.bfloat16)
    assert check_screen(real, weight[:64001], x, keep) < 0.05


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*ruin")
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3, "seed": 1}]
)
def test_generates_the_tokens_of_the_full_head_even_after_it_changed(real, monkeypatch, options):
    model = tiny_model("llama", real.device, torch.bfloat16, vocab_size=5000)
    ids = torch.randint(5000, (2, 7), device=real.device)
    for _ in range(2):
        answers = []
        for fewest in (0, 1 << 60):
            monkeypatch.setattr(head, "FEWEST_WEIGHTS", fewest)
            answers.append(bitlinear.generate(model, ids, max_new_tokens=40, **options))
        assert torch.equal(*answers)
        model.lm_head.weight.data.normal_(std=0.09)
