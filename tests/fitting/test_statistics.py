import torch

from bitlinear import Hadamard
from bitlinear.fitting.statistics import InputStatistics


def test_a_rotation_does_not_spread_the_damping_of_one_huge_input(device):
    inputs = torch.randn(4096, 128, device=device)
    inputs[:, 5] *= 100

    def predicted_error(rotation):
        statistics = InputStatistics(128, device, rotation)
        statistics.add(inputs)
        # The geometric mean of the pivots, which no rotation of one matrix changes.
        return statistics.gptq_factors.importance.double().log().mean().exp()

    rotated = predicted_error(Hadamard(128, 128).to(device))
    torch.testing.assert_close(rotated, predicted_error(None), rtol=1e-3, atol=0)
