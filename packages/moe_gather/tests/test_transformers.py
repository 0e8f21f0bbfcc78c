import copy
from functools import partial

import pytest
import torch

from oprack.testing.tensors import poisoned_allocations

transformers = pytest.importorskip("transformers")

from oprack.moe_gather import transformers_backend  # noqa: E402

transformers_backend.register()

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}
CONFIGS = {
    "mixtral": ("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "qwen3": (
        "qwen3_moe",
        {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 24},
    ),
    "qwen3-unaligned-gelu": (
        "qwen3_moe",
        {
            "num_experts": 5,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 13,
            "hidden_act": "gelu",
        },
    ),
    "mixtral-unaligned": ("mixtral", {"hidden_size": 30, "intermediate_size": 21}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 6, "num_experts_per_tok": 2}),
}


def twins(name, device, dtype=torch.float32):
    """One random model, with its eager experts and with ours."""
    kind, options = CONFIGS[name]
    eager, ours = (
        transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SIZES | options),
            experts_implementation=choice,
        )
        for choice in ("eager", "oprack")
    )
    for key, parameter in eager.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    ours.load_state_dict(eager.state_dict())
    return eager.to(device, dtype), ours.to(device, dtype)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def step(experts, x, ids, weights, forward=None):
    experts.zero_grad()
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    out = (experts if forward is None else forward)(x, ids, weights)
    out.float().square().sum().backward()
    return {"out": out, "x": x.grad, "weights": weights.grad, **gradients(experts)}


def choices(experts, device, dtype=torch.float32):
    count, _, _ = experts.down_proj.shape
    weights, ids = torch.rand(20, count, device=device).topk(2)
    return torch.randn(20, experts.config.hidden_size, dtype=dtype, device=device), ids, weights


def assert_near(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, exact in expected.items():
        assert (actual[name] - exact).norm() <= tolerance * exact.norm(), name


@pytest.mark.parametrize("name", CONFIGS)
def test_same_logits_and_gradients_as_the_eager_experts(device, name, monkeypatch):
    calls, dispatch = [], transformers_backend.dispatch
    monkeypatch.setattr(
        transformers_backend, "dispatch", lambda *a: calls.append(a) or dispatch(*a)
    )
    tokens, results = torch.randint(97, (2, 11), device=device), []
    for model in twins(name, device):
        output = model(tokens, labels=tokens)
        output.loss.backward()
        results.append({"logits": output.logits, **gradients(model)})
    assert len(calls) == SIZES["num_hidden_layers"]
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_bfloat16_and_autocast_stay_near_fp32(device, name):
    eager, ours = map(experts_of, twins(name, device))
    x, ids, weights = choices(eager, device)
    exact = step(eager, x, ids, weights)
    mixed = step(ours, x, ids, weights, torch.autocast(device, torch.bfloat16)(ours.forward))
    assert mixed["out"].dtype == torch.float32 and not torch.equal(mixed["out"], exact["out"])
    assert_near(mixed, exact, 0.02)
    assert_near(step(copy.deepcopy(ours).bfloat16(), x.bfloat16(), ids, weights), exact, 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_pairs_of_other_ranks_are_skipped(device, name, dtype):
    eager, ours = map(experts_of, twins(name, device))
    x, ids, weights = choices(eager, device)
    local = torch.rand_like(weights) < 0.5
    exact = step(eager, x, ids, weights * local)
    exact["weights"] *= local
    with poisoned_allocations():
        actual = step(ours.to(dtype), x.to(dtype), ids.where(local, 1000), weights)
    assert_near(actual, exact, 1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_compiles_without_graph_breaks(device, name):
    ours = experts_of(twins(name, device, torch.bfloat16)[1])
    inputs = choices(ours, device, torch.bfloat16)
    expected = step(ours, *inputs)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(step(ours, *inputs, compiled), expected, 0.01)


class NormedUngatedExperts(torch.nn.Module):
    """The other two kinds of experts that transformers describes, in one module."""

    has_gate = has_bias = is_transposed = False
    has_post_expert_norm = True
    act_fn = staticmethod(torch.tanh)

    def __init__(self):
        super().__init__()
        self.up_proj = torch.nn.Parameter(torch.randn(5, 24, 16) / 4)
        self.down_proj = torch.nn.Parameter(torch.randn(5, 16, 24) / 4)
        self.gains = torch.nn.Parameter(torch.randn(5, 16))

    def _apply_post_expert_norm(self, rows, ids):
        return torch.nn.functional.rms_norm(rows, (16,), eps=1e-6) * self.gains[ids]

    def forward(self, x, ids, weights):
        rows = self.act_fn(torch.einsum("td,tknd->tkn", x, self.up_proj[ids]))
        rows = torch.einsum("tkn,tkdn->tkd", rows, self.down_proj[ids])
        return (self._apply_post_expert_norm(rows, ids) * weights[..., None]).sum(1)


def test_ungated_experts_with_a_norm(device):
    experts, x = NormedUngatedExperts().to(device), torch.randn(20, 16, device=device)
    weights, ids = torch.rand(20, 5, device=device).topk(2)
    local = torch.rand_like(weights) < 0.7
    exact = step(experts, x, ids, weights * local)
    exact["weights"] *= local
    ours = partial(transformers_backend.experts_forward, experts)
    with poisoned_allocations():
        assert_near(step(experts, x, ids.where(local, 5), weights, ours), exact, 1e-5)


@pytest.mark.parametrize("name", CONFIGS)
def test_bf16_experts_run_fused_if_the_other_wheel_is_there(device, name, monkeypatch):
    fused = pytest.importorskip("oprack.cutlass_quantize.transformers_experts")
    calls, op = [], fused.fused_experts
    monkeypatch.setattr(fused, "fused_experts", lambda *a, **k: calls.append(a) or op(*a, **k))
    ours = experts_of(twins(name, device, torch.bfloat16)[1])
    inputs = choices(ours, device, torch.bfloat16)
    with_it = step(ours, *inputs)
    assert len(calls) == (name != "gpt-oss")  # Whose weights are transposed.
    monkeypatch.setattr(transformers_backend, "_fused", None)
    assert_near(with_it, step(ours, *inputs), 0.02)


@pytest.mark.parametrize("kind", ["llama4_text", "jetmoe"])
def test_a_model_that_would_ignore_the_backend_is_refused(kind):
    config = partial(transformers.AutoConfig.for_model, kind, vocab_size=97, num_hidden_layers=1)
    with torch.device("meta"):
        transformers.AutoModelForCausalLM.from_config(config())
        with pytest.raises(NotImplementedError, match="Experts never calls an experts backend"):
            transformers.AutoModelForCausalLM.from_config(config(), experts_implementation="oprack")
