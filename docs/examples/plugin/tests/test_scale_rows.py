import scaled_rows
import torch
from hypothesis import strategies

from oprack.testing import FLOATS, BadInput, Conformance


def arguments(rows, width, dtype=torch.float32):
    return torch.randn(rows, width).to(dtype), torch.randn(rows).to(dtype)


class TestScaleRows(Conformance):
    package = scaled_rows
    name = "scale_rows"

    def samples(self):
        return {"plain": lambda: arguments(5, 8), "empty": lambda: arguments(0, 3)}

    def draw(self, draw):
        size = strategies.integers(0, 40)
        return arguments(draw(size), draw(size), draw(strategies.sampled_from(FLOATS)))

    def reference(self, x, scales):
        return (scales.double()[:, None] * x.double()).to(x.dtype)

    def bad_arguments(self):
        return [BadInput("scales [3] do not fit x [2, 4]", (torch.ones(2, 4), torch.ones(3)))]
