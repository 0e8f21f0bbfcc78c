import pytest
import torch
from hypothesis import strategies as st

from oprack import moe_gather
from oprack.moe_gather import combine, dispatch
from oprack.testing import (
    FLOATS,
    INDICES,
    BadInput,
    Conformance,
    assert_same_bits,
    poisoned_allocations,
    to_device,
)

t = torch.tensor


def plan_of(ids, experts):
    kept = ids.flatten().long().clamp(max=experts)
    row_experts, pairs = kept.sort(stable=True)
    rows = pairs.argsort()
    offsets = kept.bincount(minlength=experts + 1).cumsum(0)[:-1]
    return [
        each.int()
        for each in (rows.where(kept < experts, ~rows).view(ids.shape), offsets, row_experts)
    ]


def plain_dispatch(x, ids, experts, weights=None):
    plan = plan_of(ids, experts)
    pairs = ids.flatten().clamp(max=experts).argsort(stable=True)
    routed = x.double().flatten(0, -2)[pairs // max(ids.shape[-1], 1)]
    if weights is not None:
        routed = routed * weights.double().flatten()[pairs, None]
    return routed.where(plan[2][:, None] < experts, 0).float().to(x.dtype), plan


def plain_combine(routed, plan, weights=None):
    rows = plan[0].long()
    terms = routed.double()[rows.clamp(min=0)]
    if weights is not None:
        terms = terms * weights.double()[..., None]
    return terms.where(rows[..., None] >= 0, 0).sum(-2).to(routed.dtype)


def layer(
    shape, width, experts, dtype=torch.float32, weights=torch.float32, ids=None, index=torch.int64
):
    """The arguments of dispatch. `ids` above `experts` makes some pairs skipped."""
    x = torch.randn(*shape[:-1], width).to(dtype)
    top_k_ids = torch.randint(ids or experts, shape, dtype=index)
    return x, top_k_ids, experts, weights and torch.rand(shape).to(weights)


SAMPLES = {
    "some-skipped": lambda: layer((9, 3), 24, 4, ids=6),
    "unweighted": lambda: layer((2, 5, 2), 16, 8, torch.bfloat16, None),
    "gpt-oss": lambda: layer((16, 4), 2880, 32, torch.bfloat16, torch.bfloat16),
    "half-with-fp32-weights": lambda: layer((7, 8), 1032, 256, torch.float16),
    "odd-width": lambda: layer((50, 5), 333, 5, torch.bfloat16, index=torch.int32),
    "odd-width-unweighted": lambda: layer((6, 2), 7, 3, torch.float16, None, ids=4),
    "many-blocks": lambda: layer((1100, 8), 8, 128, ids=140),
    "many-chunks": lambda: layer((33_000, 4), 1, 1024, ids=1030),
    "too-many-experts-to-count": lambda: layer((300, 4), 1, 40_000, ids=41_000),
    "one-expert": lambda: layer((700, 2), 4, 1),
    "all-skipped": lambda: layer((5, 2), 8, 0, ids=3),
    "no-tokens": lambda: layer((0, 2), 8, 4),
    "no-choices": lambda: layer((3, 0), 8, 4),
    "no-columns": lambda: layer((3, 2), 0, 4),
}


def draw_layer(draw):
    shape = draw(st.integers(0, 40)), draw(st.integers(1, 10))
    width = draw(st.integers(1, 70) | st.integers(1, 200).map(lambda n: 8 * n))
    experts = draw(st.integers(1, 300))
    dtypes = [draw(st.sampled_from(each)) for each in (FLOATS, (*FLOATS, None))]
    ids = experts * draw(st.sampled_from([1, 2]))
    return layer(shape, width, experts, *dtypes, ids, draw(st.sampled_from(INDICES)))


def returning(x, ids, experts, weights):
    """The arguments of combine, after those of dispatch."""
    return torch.randn(ids.numel(), x.shape[-1]).to(x.dtype), plan_of(ids, experts)[:1], weights


class TestDispatch(Conformance):
    package = moe_gather
    name = "dispatch"
    index_arguments = (1,)
    reference = staticmethod(plain_dispatch)
    draw = staticmethod(draw_layer)

    def samples(self):
        return SAMPLES

    def bad_arguments(self):
        x, ids, e, w = layer((4, 2), 8, 3)
        return [
            BadInput("top_k_ids must be [..., k], with a row for each token", (x, ids[0], e)),
            BadInput("top_k_ids must be int32 or int64, but is float32", (x, w, e)),
            BadInput(
                "x has shape [3, 8], which does not fit the top-k ids' [4, 2]", (x[1:], ids, e)
            ),
            BadInput("x has shape [], which does not fit", (x[0, 0], ids, e)),
            BadInput("num_experts is negative: -1", (x, ids, -1)),
            BadInput("fewer than 2^31 - 1 pairs and experts", (x, ids, 2**31)),
            BadInput("weights has shape [4, 1], but the top-k ids [4, 2]", (x, ids, e, w[:, :1])),
            BadInput("weights must be float32, float16 or bfloat16", (x, ids, e, ids)),
            BadInput("x must be float32, float16 or bfloat16, but is int32", (x.int(), ids, e, w)),
        ]

    def bad_contents(self):
        x = torch.ones(2, 8)
        return [
            BadInput(
                f"element 1 of top_k_ids is negative: {bad}",
                (x, t([[1, bad], [0, 1]]), 2),
                plain_dispatch(x, t([[1, 2], [0, 1]]), 2),
            )
            for bad in (-1, -(2**32))
        ]


class TestCombine(Conformance):
    package = moe_gather
    name = "combine"
    index_arguments = (1,)
    reference = staticmethod(plain_combine)

    def samples(self):
        return {name: lambda make=make: returning(*make()) for name, make in SAMPLES.items()}

    def draw(self, draw):
        return returning(*draw_layer(draw))

    def bad_arguments(self):
        y, plan, w = returning(*layer((4, 2), 8, 3))
        return [
            BadInput("routed has 7 rows, but the plan has 8", (y[1:], plan)),
            BadInput("routed must be 2-D", (y[0], plan)),
            BadInput(
                "routed must be float32, float16 or bfloat16, but is float64", (y.double(), plan, w)
            ),
            BadInput("plan must be the RoutePlan that dispatch returned", (y, [])),
            BadInput("plan.rows must be [..., k]", (y, [plan[0].flatten()])),
            BadInput("plan.rows must be int32 or int64", (y, [w])),
            BadInput("weights has shape [2, 4]", (y, plan, w.T)),
        ]

    def bad_contents(self):
        return [
            BadInput(
                f"element 2 of plan.rows is {bad}, but there are 4 rows",
                (torch.ones(4, 8), [t([[0, 1], [bad, 3]])]),
                t([[2.0], [1.0]]).expand(2, 8),
            )
            for bad in (4, -5, 2**32)
        ]


@pytest.mark.parametrize("repeat", [1, ~1])
def test_the_gradient_of_a_plan_that_repeats_a_row_is_an_error(device, repeat):
    routed = torch.ones(4, 8, device=device, requires_grad=True)
    out, gradients = combine(routed, [t([[0, 1], [repeat, 3]], device=device)]), []
    with pytest.raises(RuntimeError, match="must name each row once, but lacks row 2"):
        with poisoned_allocations():
            gradients += torch.autograd.grad(out.sum(), routed)
        moe_gather.check_errors()
    assert len(gradients) == (device == "cuda") and not any(each[2].any() for each in gradients)


def test_example(device):
    x = t([[1.0], [2.0], [3.0]], device=device)
    ids = t([[2, 0], [0, 7], [2, 1]], device=device)
    routed, plan = dispatch(x, ids, 3)
    assert routed.flatten().tolist() == [1, 2, 3, 1, 3, 0]
    assert plan.rows.tolist() == [[3, 0], [1, ~5], [4, 2]]
    assert (plan.offsets.tolist(), plan.experts.tolist()) == ([2, 3, 5], [0, 0, 1, 2, 2, 3])
    assert combine(routed, plan).flatten().tolist() == [2, 2, 6]


def test_weights_may_apply_before_or_after_linear_experts(device):
    x, ids, experts, weights = to_device(layer((30, 4), 16, 6, ids=8), device)
    inputs = x.requires_grad_(), weights.requires_grad_()
    matrices = torch.randn(8, 16, 12, device=device)
    seed = torch.randn(30, 12, device=device)

    def run(before, after):
        routed, plan = dispatch(x, ids, experts, before)
        return combine((routed[:, None] @ matrices[plan.experts])[:, 0], plan, after)

    plain = torch.einsum("tk,td,tkdn->tn", weights * (ids < experts), x, matrices[ids])
    expected = plain, torch.autograd.grad(plain, inputs, seed)
    for out in (run(weights, None), run(None, weights)):
        actual = out, torch.autograd.grad(out, inputs, seed)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_nothing_of_a_skipped_pair_is_used(device):
    x, ids, experts, weights = to_device(layer((9, 3), 24, 4, ids=6), device)
    skipped = ids >= experts
    weights = weights.masked_fill(skipped, torch.nan).requires_grad_()
    routed, plan = dispatch(x.requires_grad_(), ids, experts, weights)
    tail = (plan.experts == experts)[:, None]
    assert tail.any() and not routed.masked_select(tail).any()

    results = routed.detach().masked_fill(tail, torch.nan).requires_grad_()
    out = combine(results, plan, weights)
    grad_x, before = torch.autograd.grad(routed, (x, weights), results.detach())
    grad_results, after = torch.autograd.grad(out.sum(), (results, weights))
    assert all(each.isfinite().all() for each in (out, grad_x, before, grad_results, after))
    assert not (before[skipped].any() or after[skipped].any())
    assert not grad_results.masked_select(tail).any()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int16, torch.float64, torch.bool])
def test_unweighted_dispatch_copies_any_dtype(device, dtype):
    x, ids = torch.randn(10, 5).mul(3).to(dtype), torch.randint(4, (10, 2))
    routed, _ = dispatch(*to_device((x, ids), device), 4)
    assert_same_bits(routed, x[ids.flatten().argsort(stable=True) // 2])


def test_sums_are_rounded_once(device):
    routed = t([[256.0]] + [[1.0]] * 4, dtype=torch.bfloat16, device=device)
    assert combine(routed, [torch.arange(5, device=device)[None]]).item() == 260


def test_frozen_weights_save_no_activations(device):
    x, ids, experts, weights = to_device(layer((9, 3), 24, 4), device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda s: saved.append(s) or s, lambda s: s):
        out = combine(*dispatch(x.requires_grad_(), ids, experts, weights), weights)
    assert {each.shape for each in saved} == {ids.shape}
    out.sum().backward()
    torch.testing.assert_close(x.grad, weights.square().sum(1, keepdim=True).expand_as(x))


def test_a_damaged_plan_is_an_error_in_the_backward_too(device):
    grad, rows = torch.ones(2, 8, device=device), t([[0, 9], [2, 3]], device=device)
    with pytest.raises(RuntimeError, match=r"element 1 of plan\.rows is 9"):
        torch.ops.oprack._combine_backward(grad, rows, None, None)
        moe_gather.check_errors()


def test_second_derivatives_are_errors(device):
    x, ids, experts, _ = to_device(layer((4, 2), 8, 3), device)
    routed, plan = dispatch(x.requires_grad_(), ids, experts)
    for name, out, source in [("dispatch", routed, x), ("combine", combine(routed, plan), routed)]:
        (grad,) = torch.autograd.grad(out.square().sum(), source, create_graph=True)
        with pytest.raises(RuntimeError, match=f"{name} has no second derivative"):
            grad.sum().backward()


@pytest.mark.large
def test_more_than_2_31_elements(device):
    tokens, width = 2**17 + 3, 2**13
    x = torch.rand(tokens, 1, device=device).bfloat16().repeat(1, width).requires_grad_()
    ids = torch.arange(2, device=device).expand(tokens, 2)
    weights = torch.ones(tokens, 2, device=device, requires_grad=True)
    routed, plan = dispatch(x, ids, 2)
    assert torch.equal(routed[:, -1], x[:, 0].repeat(2))
    out = combine(routed, plan, weights)
    assert torch.equal(out[:, -1], 2 * x[:, 0])
    out.backward(x.detach())
    assert torch.equal(x.grad[:, -1], 2 * x[:, 0])
    torch.testing.assert_close(weights.grad[:, 1], width * x[:, 0].float() ** 2, rtol=1e-4, atol=0)
