import torch
from hypothesis import strategies as st

from oprack import scaling
from oprack.testing import FLOATS, BadInput, Conformance


class TestScaleValues(Conformance):
    package = scaling
    name = "scale_values"

    def samples(self):
        return {"plain": lambda: (torch.randn(5, 7), 1.5), "empty": lambda: (torch.randn(0), 2.0)}

    def draw(self, draw):
        values = torch.randn(draw(st.integers(0, 999))).to(draw(st.sampled_from(FLOATS)))
        return values, draw(st.floats(-9, 9))

    def reference(self, values, factor):
        return (values.float() * factor).to(values.dtype)

    def bad_arguments(self):
        return [BadInput("values must be float32, float16 or bfloat16", (torch.arange(3), 2.0))]
