"""`fused_experts`."""

import pytest
import torch
from experts_cases import FORMATS, assert_near, changed, named, operands, reference
from hypothesis import strategies as st

from oprack import cutlass_quantize
from oprack.cutlass_quantize import _experts_backward, fused_experts
from oprack.cutlass_quantize.experts import ACTIVATIONS
from oprack.testing import BadInput, Conformance, assert_same_bits, poisoned_allocations, to_device

TRAINED = "x", "top_k_weights", "gate_up_proj", "down_proj", "gate_up_bias", "down_bias"


def trained(arguments):
    given = named(arguments)
    leaves = [given[name] for name in TRAINED if given[name] is not None]
    return [
        leaf.requires_grad_() for leaf in leaves if leaf.is_floating_point() and leaf.itemsize > 1
    ]


class TestFusedExperts(Conformance):
    package, name = cutlass_quantize, "fused_experts"
    index_arguments = (1,)

    def samples(self):
        return {
            "plain": lambda: operands("bf16", bias=True, skipped=1),
            "int4": lambda: operands("int4", width=96, bias=True, ordered=True, skipped=1),
            "fp8": lambda: operands("fp8", bias=True),
            "blocks": lambda: operands("block_fp8", width=208, inner=192),
            "int8": lambda: operands("int8", gated=False, activation="relu2"),
            "odd": lambda: operands("bf16", 5, 3, 7, 37, 21, bias=True),
            "odd int4": lambda: operands("int4", 5, 3, 7, 37, 21, size=6),
            "odd blocks": lambda: operands("block_fp8", 5, 3, 7, 37, 21, size=(5, 16)),
            "batch": lambda: operands("bf16", ids=torch.randint(4, (2, 3, 2))),
            "no tokens": lambda: operands("bf16", tokens=0),
            "no choices": lambda: operands("fp8", top_k=0),
            "no experts": lambda: operands("bf16", experts=0, skipped=2),
            "no width": lambda: operands("bf16", width=0, bias=True),
            "nothing inside": lambda: operands("bf16", inner=0, bias=True),
        }

    def draw(self, draw):
        sizes = [draw(st.integers(1, most)) for most in (80, 5, 40)]
        sizes += [draw(st.integers(1, 150) | st.sampled_from([64, 128, 256])) for _ in range(2)]
        return operands(
            draw(st.sampled_from(FORMATS)),
            *sizes,
            bias=draw(st.booleans()),
            skipped=draw(st.integers(0, 3)),
            gated=draw(st.booleans()),
            activation=draw(st.sampled_from(ACTIVATIONS)),
        )

    reference = staticmethod(reference)
    compare = staticmethod(assert_near)

    def compare_accepted(self, arguments, actual, expected):
        """As in a GEMM, a term near fp32's limit may overflow where the fp64 reference does not."""
        if abs(named(arguments)["up_offset"]) < 1e30:
            expected = self.with_overflows(arguments, actual, expected)
            super().compare_accepted(arguments, actual, expected)

    def with_grad(self, arguments):
        trained(arguments)
        return arguments

    def bad_arguments(self):
        plain, fp8, int4 = operands("bf16"), operands("fp8"), operands("int4")
        given = named(plain)
        return [
            BadInput(message, changed(arguments, **changes))
            for message, arguments, changes in [
                ("does not fit top_k_ids", plain, {"x": given["x"][1:]}),
                ("top_k_weights has shape [9, 1]", plain, {"top_k_weights": torch.ones(9, 1)}),
                ("do not fit", plain, {"down_proj": given["down_proj"][1:]}),
                ("down_proj must have shape [4, 128, 128]", plain, {"gated": False}),
                ("down_bias must have shape [4, 128]", plain, {"down_bias": torch.ones(128)}),
                ("activation must be one of", plain, {"activation": "tanh"}),
                ("must be positive, but are 0", plain, {"gate_limit": 0.0}),
                ("block_size does not go with", plain, {"block_size": [128, 128]}),
                ("block_size must be two positive", fp8, {"block_size": [128]}),
                ("is float8_e4m3fn, and needs down_scale", fp8, {"down_scale": None}),
                (
                    "gate_up_scale must have shape [4, 4, 128]",
                    int4,
                    {"gate_up_scale": torch.ones(4, 3, 128)},
                ),
            ]
        ]

    def bad_contents(self):
        good = operands("bf16")
        ids = good[1].clone()
        ids[2, 1] = -3
        skipping = reference(*changed(good, top_k_ids=ids.where(ids >= 0, 4)))
        return [
            BadInput(
                "element 5 of top_k_ids is negative: -3", changed(good, top_k_ids=ids), [skipping]
            )
        ]


def check(arguments, device, gradients=False):
    ours = to_device(arguments, device)
    leaves = [trained(each) if gradients else [] for each in (ours, arguments)]
    with poisoned_allocations():
        actual, expected = fused_experts(*ours), reference(*arguments)
        assert_near(actual, expected)
        assert_same_bits(fused_experts(*ours), actual)
        if gradients:
            seed = torch.randn(expected.shape).bfloat16()
            found = torch.autograd.grad(actual, leaves[0], seed.to(device))
            for pair in zip(found, torch.autograd.grad(expected, leaves[1], seed), strict=True):
                assert_near(*pair)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_its_gradient(device, activation, gated, tokens):
    limits = {"gate_limit": 1.3, "up_limit": 0.9, "alpha": 1.7, "up_offset": 1.0}
    for options in ({}, limits):
        arguments = operands("bf16", tokens, gated=gated, activation=activation, **options)
        check(arguments, device, gradients=True)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_very_uneven_experts(device, format, gated):
    """Every size of tile occurs, beside experts without rows, and over several scans of them."""
    sizes = torch.tensor([0, 1, 0, *range(15, 180, 16), *[0] * 30, 700, 3, 40])
    ids = torch.arange(len(sizes)).repeat_interleave(sizes)
    ids = ids[torch.randperm(len(ids))][: len(ids) // 2 * 2].view(-1, 2)
    arguments = operands(
        format, experts=len(sizes) - 1, width=336, inner=320, ids=ids, bias=True, gated=gated
    )
    check(arguments, device, gradients=True)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "sizes",
    [(1, 8, 16, 2048, 768), (16, 8, 128, 512, 256), (3000, 2, 2, 256, 128), (2500, 8, 700, 64, 32)],
    ids=str,
)
def test_sizes_of_real_layers(format, sizes):
    check(operands(format, *sizes, size=128 if format == "int4" else None), "cuda")


def test_more_uneven_experts_than_torch_multiplies_at_once(device):
    check(operands("bf16", 300, 4, 1100, 24, 16, bias=True, skipped=5), device, gradients=True)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sizes", [(9, 2, 4, 37, 21), (700, 2, 2, 256, 128)], ids=str)
def test_the_backward_replays_in_a_cuda_graph(format, sizes):
    """A capture fails if anything waits. The replay then meets other ids than the capture did."""
    given = operands(format, *sizes, bias=True)
    static, fresh = to_device(given, "cuda"), to_device(given, "cuda")
    fresh[1][::2] = 1

    def gradients(arguments):
        leaves = trained(arguments)
        return torch.autograd.grad(fused_experts(*arguments).sum(), leaves)

    expected = gradients(fresh)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = gradients(static)
    static[1].copy_(fresh[1])
    graph.replay()
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_nan_stays_with_its_token(device, format):
    for tokens in (9, 90):
        arguments = to_device(operands(format, tokens, inner=128), device)
        clean = fused_experts(*arguments)
        arguments[0][4, 7] = torch.nan
        spoiled = fused_experts(*arguments)
        assert spoiled[4].isnan().all()
        assert_same_bits([spoiled[:4], spoiled[5:]], [clean[:4], clean[5:]])


@pytest.mark.parametrize("format", FORMATS)
def test_experts_without_rows_are_not_read(device, format):
    arguments = to_device(operands(format, 90, ids=torch.randint(2, (90, 2)) * 2), device)
    clean = fused_experts(*arguments)
    for name, tensor in named(arguments).items():
        if name.endswith(("proj", "scale")) and tensor is not None and tensor.is_floating_point():
            tensor[1::2] = torch.nan
    assert_same_bits(fused_experts(*arguments), clean)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_the_backward_dequantizes_in_parts(device, format, monkeypatch):
    monkeypatch.setattr(_experts_backward, "_MOST_DEQUANTIZED", 1)
    check(operands(format, width=288, inner=160, ordered=True), device, gradients=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_floats_are_rounded_to_bf16(device, dtype):
    plain = operands("bf16", bias=True)
    check(changed(plain, **{name: named(plain)[name].to(dtype) for name in TRAINED}), device, True)


def test_it_keeps_only_the_first_projection_for_the_backward(device):
    arguments, kept = to_device(operands("bf16", 50), device), []
    trained(arguments)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        fused_experts(*arguments)
    own = [t for t in kept if t.is_floating_point() and not any(t is a for a in arguments)]
    assert [t.shape for t in own] == [(100, 128)]


def test_a_program_that_was_exported_without_gradients_trains(device):
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return fused_experts(*tensors)

    tensors = to_device(operands("bf16")[:5], device)
    exported = torch.export.export(Layer(), tensors).module()
    leaves = trained(tensors)
    found = [torch.autograd.grad(f(*tensors).sum(), leaves) for f in (exported, fused_experts)]
    assert_same_bits(*found)


def test_a_gradient_for_the_scales_is_refused(device):
    arguments = to_device(operands("fp8"), device)
    named(arguments)["down_scale"].requires_grad_()
    with pytest.raises(RuntimeError, match="fused_experts has no gradient for scales"):
        fused_experts(*arguments).sum().backward()


def test_a_bad_order_is_reported(device):
    arguments = to_device(operands("int4", ordered=True, ids=torch.ones(3, 2).long()), device)
    named(arguments)["down_order"][1, 5] = 64
    with pytest.raises(RuntimeError, match=r"element 69 of an order is 64, outside \[0, 64\)"):
        fused_experts(*arguments)
        cutlass_quantize.check_errors()
