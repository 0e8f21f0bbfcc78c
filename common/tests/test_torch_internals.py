"""These fail when a torch release moves or changes a private interface that oprack uses."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from oprack.core import torch_internals as internals

ROOT = Path(__file__).parents[2]
# Private attributes of torch's objects, which no import shows.
ATTRIBUTES = {"_op", "_schema", "_current_level", "_get_dispatch", "_unscale_grads_", "_dir"}


@pytest.mark.parametrize("name", internals.PATHS)
def test_each_name_is_found(name):
    assert getattr(internals, name) is not None


def test_a_name_that_has_moved_is_an_error_that_says_so(monkeypatch):
    monkeypatch.setitem(internals.PATHS, "gone", "torch._C:_no_such_thing")
    with pytest.raises(ImportError, match=r"_no_such_thing, which torch .* lacks"):
        _ = internals.gone


def test_ops_and_tensors():
    add, x = torch.ops.aten.add.Tensor, torch.ones(1, requires_grad=True)
    assert internals.schema_of(add).arguments[0].name == "self"
    assert internals.any_requires_grad([x]) and not internals.any_requires_grad(x.detach(), 1)
    with internals.BelowAutograd():
        result = internals.kernel_of(add)(x, x)
    assert result == 2 and not result.requires_grad
    guard = internals.BelowAutograd()  # Without `with`, it acts until it is dropped.
    assert not add(x, x).requires_grad
    del guard
    assert add(x, x).requires_grad
    before = internals.version_of(result)
    assert internals.version_of(result.add_(1)) == before + 1


def test_a_subclass_over_real_memory_can_run_the_plain_op():
    class Doubles(torch.Tensor):
        __torch_function__ = internals.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, arguments=(), keywords=None):
            with internals.WithoutPythonDispatch():
                return 2 * op(*arguments, **keywords or {})

    plain = torch.ones(1)
    ours = internals.make_subclass(Doubles, plain)
    assert ours.data_ptr() == plain.data_ptr() and (ours + 2).tolist() == [6]


def test_a_shortened_function():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    x = torch.ones((), requires_grad=True)
    y = internals.shorten_function(Triple)(x)
    assert (y, *torch.autograd.grad(y, x)) == (3, 3)


@pytest.mark.torchscript
def test_autocast_and_tracing_show():
    seen = [internals.any_autocast(), internals.in_jit_trace()]
    with torch.autocast("cpu"):
        seen.append(internals.any_autocast())
    note = lambda x: seen.append(internals.in_jit_trace()) or x + 1  # noqa: E731
    torch.jit.trace(note, torch.ones(1), check_trace=False)
    assert seen == [False, False, True, True]


def test_modes():
    def modes():
        return internals.in_forward_mode(), internals.in_transform(), internals.is_exporting()

    seen = []

    class Notes(nn.Module):
        def forward(self, x):
            seen.append(modes())
            assert internals.is_traced() == (seen[-1][0] or seen[-1][2])
            return x + 1

    Notes()(torch.ones(2))
    with forward_ad.dual_level():
        Notes()(torch.ones(2))
    torch.vmap(Notes())(torch.ones(2))
    torch.export.export(Notes(), (torch.ones(2),))
    assert [[i for i in range(3) if each[i]] for each in seen] == [[], [0], [1], [2]]


def test_dynamo_tells_an_export_from_a_compilation():
    class Adds(nn.Module):
        def forward(self, x):
            return x + internals.is_exporting()

    x = torch.zeros(())
    compiled = torch.compile(Adds(), fullgraph=True, backend="eager")
    assert compiled(x) == 0
    assert torch.export.export(Adds(), (x,), strict=True).module()(x) == 1
    assert compiled(x) == 0


@pytest.mark.parametrize("whole", [True, False])
def test_the_running_backward(whole):
    x, other, events = *(torch.ones(1, requires_grad=True) for _ in range(2)), []
    y = x * other

    def note(_):
        internals.at_end_of_backward(lambda: events.append("end"))
        assert internals.current_backward() != -1 and internals.current_node() is y.grad_fn
        runs = internals.will_execute(y.grad_fn.next_functions[1][0])
        events.extend([internals.retains_graph(), internals.wants_all_gradients(), runs])

    y.grad_fn.register_prehook(note)
    y.backward(retain_graph=whole, inputs=None if whole else [x])
    assert events == [whole, whole, whole, "end"]
    assert internals.current_backward() == -1


def test_a_grad_scaler():
    calls = []

    class Scaler(torch.amp.GradScaler):
        pass

    internals.wrap_unscale(Scaler, lambda usual: lambda *given: calls.append(1) or usual(*given))
    scaler, x = Scaler("cpu", init_scale=8), torch.ones(1, requires_grad=True)
    scaler.scale(x).backward()
    assert internals.loss_scale_of(scaler) == 8
    scaler.step(torch.optim.SGD([x]))
    internals.overflows_of(scaler, "tables")[x.device] = torch.ones(())
    scaler.update()
    assert calls and scaler.get_scale() == 4


def test_the_module_hooks_that_the_layers_override():
    for name, parameters in {
        "_apply": "self fn recurse",
        "_save_to_state_dict": "self destination prefix keep_vars",
        "_load_from_state_dict": "self state_dict prefix local_metadata strict missing_keys "
        "unexpected_keys error_msgs",
    }.items():
        assert " ".join(inspect.signature(getattr(nn.Module, name)).parameters) == parameters


def private_uses(source):
    def is_private(path):
        first, *rest = path.split(".")
        return first == "torch" and any(p.startswith("_") and not p.endswith("__") for p in rest)

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            if node.attr in ATTRIBUTES or (is_private(path) and ".ops.oprack." not in path):
                yield path
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(is_private, (module + alias.name for alias in node.names))


def test_no_other_source_uses_a_private_interface():
    assert [*private_uses("from torch import _C\nop._schema")] == ["torch._C", "op._schema"]
    patterns = ["common/src/**/*.py", "common/runtime/*.py", "ci/*.py", "docs/examples/*.py"]
    patterns += ["packages/*/src/**/*.py", "packages/*/benchmarks/*.py"]
    for file in (file for pattern in patterns for file in ROOT.glob(pattern)):
        if file.resolve().name != "torch_internals.py":
            assert not [*private_uses(file.read_text(encoding="utf-8"))], file
