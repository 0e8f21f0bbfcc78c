"""Gradients that are not finite, and GradScaler."""

import copy
import warnings

import pytest
import torch
from tbe_twin import ADAM, SGD, Twin, assert_close, batch_for, build, name_of, stored
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint

from oprack.tbe_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbOptimType,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
    check_errors,
)
from oprack.testing import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*not finite")
FUSED = [
    optimizer
    for optimizer in EmbOptimType
    if optimizer.name
    in ("EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "ADAM", "PARTIAL_ROWWISE_LAMB", "LARS_SGD")
]


@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
@pytest.mark.parametrize("widths", [(8, 16), (7, 5), (128, 260), (1024, 515)], ids=str)
@pytest.mark.parametrize("size", [12, 3000])
def test_a_row_whose_gradient_is_not_finite_stays_and_the_others_train(
    device, optimizer, widths, size
):
    """The popular rows' lookups span many tiles of a GPU, and the rare rows' lie within one."""
    module = build([(4 * size, width) for width in widths], device, optimizer=optimizer)
    twin, batch = Twin(module), batch_for(module, size)
    grad = torch.randint(1, 4, (size, sum(widths)), device=device).float()
    bad = torch.tensor([torch.inf, -torch.inf, torch.nan], device=device).repeat(size // 12)
    grad[torch.arange(len(bad)), torch.randint(sum(widths), bad.shape)] = bad
    with pytest.warns(UserWarning, match=r"gradient of row \d+ of table [01] is not finite"):
        module(*batch).backward(grad)
        check_errors()
    twin.step(*batch, grad)
    twin.assert_same_state()


@pytest.mark.parametrize("clips", [False, True])
def test_the_warning_names_the_row_and_clipping_hides_nothing(device, clips):
    options = {"weights_precision": SparseType.FP16, "gradient_clipping": clips}
    module = build([(5, 4), (9, 4)], device, table_names=["a", "b"], **options)
    before = copy.deepcopy(stored(module))
    output = module(torch.tensor([7], device=device), torch.tensor([0, 0, 1], device=device))
    with pytest.warns(UserWarning, match=r"row 7 of table 1 \(b\) is not finite"):
        output.backward(torch.full_like(output, torch.inf))
        check_errors()
    assert_same_bits(stored(module), before)


@pytest.mark.parametrize("width", [8, 1024])
def test_a_gradient_that_autograd_gets_keeps_its_overflow(device, width):
    dense = DenseTableBatchedEmbeddingBagsCodegen([(3, width)], device=device)
    for module in (dense, build([(3, width)], device, optimizer=EmbOptimType.NONE)):
        output = module(torch.tensor([1], device=device), torch.tensor([0, 1], device=device))
        output.backward(torch.full_like(output, torch.inf))
        (gradient,) = (each.grad for each in module.parameters() if each.numel())
        assert gradient.to_dense().view(3, width).isinf().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("how", ["eager", "compiled", "checkpoint", "reentrant", "two-losses"])
@pytest.mark.parametrize("optimizer", [SGD, ADAM], ids=name_of)
def test_the_stock_recipe_trains_as_it_trains_embedding_bag(device, how, optimizer):
    """The scale starts so high that fp16 overflows, and grows until it does again."""
    torch.compiler.reset()
    bag = nn.EmbeddingBag(6, 8, mode="sum", include_last_offset=True, device=device)
    tables = SplitTableBatchedEmbeddingBagsCodegen.from_embeddings(
        [bag], optimizer=optimizer, learning_rate=0.1
    )
    # Every row is in every batch, so that a dense Adam steps as a sparse one does.
    batch = torch.arange(6, device=device), torch.tensor([0, 1, 4, 6], device=device)
    signs = torch.randint(2, (12, 3, 8), device=device) * 2 - 1
    calls = {
        "compiled": torch.compile(tables, fullgraph=True),
        "checkpoint": lambda *batch: checkpoint(tables, *batch, use_reentrant=False),
        "reentrant": lambda *batch: checkpoint(
            lambda _: tables(*batch), torch.ones(1, requires_grad=True), use_reentrant=True
        ),
    }
    scales = []
    for call, module in [(bag, bag), (calls.get(how, tables), tables)]:
        kind = torch.optim.SGD if optimizer == SGD else torch.optim.Adam
        stepper = kind(module.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device, 2.0**17, growth_interval=3)
        scales.append([])
        for sign in signs:
            stepper.zero_grad()
            losses = (call(*batch).half().float() * sign).sum(1)
            if how == "two-losses":
                torch.autograd.backward(scaler.scale([losses[0], losses[1:].sum()]))
            else:
                scaler.scale(losses.sum()).backward()
            scaler.step(stepper)
            scaler.update()
            scales[-1].append(scaler.get_scale())
    assert scales[0] == scales[1] and min(scales[0]) < max(scales[0][4:])
    assert_close(tables.split_embedding_weights()[0], bag.weight.cpu())


@pytest.mark.parametrize("compiled", [False, True])
def test_clipping_applies_to_the_unscaled_gradient(device, compiled):
    torch.compiler.reset()
    module = build([(9, 8)], device, gradient_clipping=True, max_gradient=0.5)
    twin, (indices, offsets) = Twin(module), batch_for(module, 20)
    weights = torch.randn(len(indices), device=device, requires_grad=True)
    grad = torch.randn(20, 8, device=device)
    output = (torch.compile(module) if compiled else module)(indices, offsets, weights)
    torch.amp.GradScaler(device, 1000.0).scale((output * grad).sum()).backward()
    twin.step(indices, offsets, grad, weights)
    twin.assert_same_state()
    assert_close(weights.grad / 1000, twin.sample_gradient)


def test_a_scale_ends_with_its_backward_even_if_that_fails(device):
    module, scaler = build([(9, 8)], device), torch.amp.GradScaler(device)
    twin, batch = Twin(module), batch_for(module, 20)
    output = module(*batch)
    output.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scaler.scale(output.sum()).backward()
    twin.train_both(*batch)
    scaler.scale(module(*batch).sum()).backward()
    twin.step(*batch, torch.ones(20, 8))
    twin.train_both(*batch)


def test_other_scalers(device):
    module = build([(9, 8)], device)

    class Later(ShardedGradScaler):
        def scale(self, outputs):
            self._lazy_init_scale_growth_tracker(outputs.device)
            return outputs * self._scale

    twin, batch = Twin(module), batch_for(module, 20)
    for scaler in (
        ShardedGradScaler(device),
        Later(device),
        torch.amp.GradScaler(device, enabled=False),
    ):
        scaler.scale(module(*batch).sum()).backward()
        twin.step(*batch, torch.ones(20, 8))
        twin.assert_same_state()


def test_a_scaler_is_otherwise_as_it_was(device):
    build([(9, 8)], device)
    x, scaler = torch.ones(2, device=device, requires_grad=True), torch.amp.GradScaler(device, 4.0)
    assert [type(each) for each in scaler.scale((x, [x.detach()]))] == [torch.Tensor, list]
    assert [each.tolist() for each in scaler.scale(iter([x]))] == [[4, 4]]
    with pytest.raises(AssertionError, match="No inf checks"):
        scaler.step(torch.optim.SGD([x]))


@pytest.mark.gpu
def test_a_scaled_backward_neither_waits_nor_breaks_a_capture():
    module, scaler = build([(9, 8)], "cuda", optimizer=ADAM), torch.amp.GradScaler("cuda")
    twin, batch, grad = Twin(module), batch_for(module, 20), torch.ones(20, 8, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.scale((module(*batch) * grad).sum()).backward()
        scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    twin.step(*batch, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scaler.scale((module(*batch) * grad).sum()).backward()
        scaler.update()
    for value in (2.0, torch.inf, 3.0):
        grad.fill_(value)
        graph.replay()
        if value != torch.inf:
            twin.step(*batch, grad)
        twin.assert_same_state()
    assert scaler.get_scale() == 2**15
