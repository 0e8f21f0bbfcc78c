"""Each fused optimizer over several steps, against its formula in float64."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tbe_twin import ADAGRAD, ADAM, FUSED, Twin, batch_for, build, name_of, stored

from oprack.tbe_training import EmbOptimType, PoolingMode, SparseType, WeightDecayMode
from oprack.testing import assert_same_bits, to_device

DECAYING = [kind for kind in FUSED if not kind.name.startswith("EXACT")]
TUNED = {"beta1": 0.8, "beta2": 0.95, "momentum": 0.7, "eta": 0.5}
# One set per kernel: rows in 1, 2 and 4 vectors a lane or streamed, and odd ones held or streamed.
WIDTHS = [(8, 48), (256,), (500, 4), (1028,), (1, 67), (131,)]


def train(module, steps=4, size=40, longest=5):
    twin = Twin(module)
    for step in range(steps):
        module.set_learning_rate(0.1 / (step + 1))
        twin.train_both(*batch_for(module, size, longest))


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
def test_each_optimizer_at_each_width(device, optimizer, widths):
    """Row 0 has enough lookups to span tiles, and most rows are absent from most steps."""
    decay = {"weight_decay": 0.3} if optimizer in DECAYING else {}
    shapes = [(150, width) for width in widths]
    train(build(shapes, device, optimizer=optimizer, **TUNED, **decay), longest=12)


@pytest.mark.parametrize("precision", [SparseType.FP16, SparseType.BF16], ids=name_of)
@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
def test_16_bit_tables(device, optimizer, precision):
    for width in (24, 5, 600):
        train(build([(60, width)], device, optimizer=optimizer, weights_precision=precision), 3)


@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
def test_clipping_comes_before_the_sum(device, optimizer):
    options = {"gradient_clipping": True, "max_gradient": 0.4, "pooling_mode": PoolingMode.MEAN}
    for width in (8, 520):
        train(build([(20, width)], device, optimizer=optimizer, **options))


@pytest.mark.parametrize("width", [12, 7, 8192])
@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("mode", [WeightDecayMode.L2, WeightDecayMode.DECOUPLE], ids=name_of)
def test_rowwise_adagrad_with_decay_and_max_norm(device, mode, limited, width):
    max_norm = limited * (width / 3) ** 0.5  # About half of the rows start above it.
    train(build([(40, width)], device, weight_decay=0.3, weight_decay_mode=mode, max_norm=max_norm))


@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
def test_zero_gradient_on_zero_rows_stays_zero(device, optimizer):
    module = build([(9, 8)], device, optimizer=optimizer)
    module.init_embedding_weights_uniform(0, 0)
    output = module(*batch_for(module, 9))
    output.backward(torch.zeros_like(output))
    assert not module.split_embedding_weights()[0].any()


@pytest.mark.parametrize("optimizer", ["LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD"])
def test_a_row_of_zeros_has_a_trust_ratio_of_one(device, optimizer):
    module = build([(1, 4)], device, optimizer=EmbOptimType[optimizer], learning_rate=0.5, eps=1e-8)
    module.init_embedding_weights_uniform(0, 0)
    module(*(torch.tensor(x, device=device) for x in ([0], [0, 1]))).sum().backward()
    torch.testing.assert_close(module.split_embedding_weights()[0].cpu(), torch.full((1, 4), -0.5))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e39])
def test_hyperparameters_must_be_finite(value):
    for name in ("learning_rate", "eps", "momentum", "eta", "weight_decay"):
        with pytest.raises(ValueError, match=f"{name} must be finite"):
            build([(1, 4)], **{name: value})
    module = build([(1, 4)], learning_rate=0.5)
    with pytest.raises(ValueError, match="learning_rate must be finite"):
        module.set_learning_rate(value)
    with pytest.raises(ValueError, match="learning_rate must be finite"):
        module.update_hyper_parameters({"lr": value})
    assert module.get_learning_rate() == 0.5


@pytest.mark.parametrize(
    ("optimizer", "shapes"),
    [
        (EmbOptimType.EXACT_SGD, None),
        (ADAGRAD, {"sum": (5,)}),
        (EmbOptimType.EXACT_ADAGRAD, {"sum": (5, 4)}),
        (ADAM, {"exp_avg": (5, 4), "exp_avg_sq": (5, 4)}),
        (EmbOptimType.LAMB, {"exp_avg": (5, 4), "exp_avg_sq": (5, 4)}),
        (EmbOptimType.PARTIAL_ROWWISE_ADAM, {"exp_avg": (5, 4), "exp_avg_sq": (5,)}),
        (EmbOptimType.PARTIAL_ROWWISE_LAMB, {"exp_avg": (5, 4), "exp_avg_sq": (5,)}),
        (EmbOptimType.LARS_SGD, {"momentum_buffer": (5, 4)}),
        (EmbOptimType.NONE, None),
    ],
    ids=name_of,
)
def test_state_names_in_order(optimizer, shapes):
    states = build([(5, 4)], optimizer=optimizer).get_optimizer_state()
    found = [[(name, view.shape) for name, view in state.items()] for state in states]
    assert found == ([list(shapes.items())] if shapes else [])


def test_updated_hyperparameters(device):
    module = build([(20, 8)], device, optimizer=ADAM)
    twin = Twin(module)
    twin.train_both(*batch_for(module, 20))
    changes = {"lr": 0.3, "eps": 0.1, "beta1": 0.0, "beta2": 0.5, "weight_decay": 0.2}
    module.update_hyper_parameters(changes)
    vars(twin.options).update(changes)
    assert module.get_learning_rate() == 0.3
    twin.train_both(*batch_for(module, 20))

    with pytest.raises(NotImplementedError, match="changing 'lower_bound'"):
        module.update_hyper_parameters({"eps": 9, "lower_bound": 1})
    with pytest.raises(ValueError, match="beta1 must be in"):
        module.update_hyper_parameters({"eps": 9, "beta1": 2})
    twin.train_both(*batch_for(module, 20))


def trained_bits():
    torch.manual_seed(0)
    results = []
    for precision in (SparseType.FP32, SparseType.FP16, SparseType.BF16):
        module = build(
            [(500, 72), (9, 37)], optimizer=EmbOptimType.LAMB, weights_precision=precision
        )
        for table in module.split_embedding_weights():  # torch's own kernels may vary by CPU.
            table.copy_(torch.arange(table.numel()).view(table.shape) % 97 / 64)
        output = module(*batch_for(module, 2000))
        output.backward(output.detach())
        results.append(to_device([output.detach(), stored(module)], "cpu"))
    return results


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_cpu_bits_do_not_depend_on_vector_size_or_threads(isa, tmp_path):
    code = (
        "import sys, torch, test_optimizers as t; from oprack.tbe_training import _native;"
        "assert _native.cpu_isa() in ('baseline', sys.argv[2]);"
        "torch.set_num_threads(3); torch.save(t.trained_bits(), sys.argv[1])"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "bits.pt", isa],
        cwd=Path(__file__).parent,
        env=os.environ | {"OPRACK_CPU_ISA": isa},
        check=True,
    )
    assert_same_bits(torch.load(tmp_path / "bits.pt"), trained_bits())
