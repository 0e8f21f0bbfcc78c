"""A batch size per feature and rank, and the output buffer that several modules share."""

import pytest
import torch
from tbe_twin import FUSED, Twin, assert_close, batch_for, build, name_of

from oprack.tbe_training import PoolingMode, check_errors

SHAPES, SIZES = [(30, 8), (7, 4)], [[3, 0, 5], [2, 4, 2]]


def test_output_is_ordered_by_rank_then_feature(device):
    module = build([(4, 1), (4, 2)], device)
    first, second = module.split_embedding_weights()
    first.copy_(torch.arange(4)[:, None])
    second.copy_(torch.arange(10, 18).view(4, 2))
    indices, offsets = torch.tensor([1, 2, 3, 0, 3], device=device), torch.arange(6, device=device)
    output = module(indices, offsets, batch_size_per_feature_per_rank=[[2, 1], [1, 1]])
    assert output.tolist() == [1, 2, 10, 11, 3, 16, 17]


@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
def test_each_optimizer(device, optimizer):
    module = build(SHAPES, device, optimizer=optimizer, pooling_mode=PoolingMode.MEAN)
    twin = Twin(module)
    for sizes in (SIZES, [[0], [0]], [[5000, 1], [0, 9000]], torch.randint(4, (2, 300)).tolist()):
        indices, offsets = batch_for(module, sizes)
        weights = torch.randn(len(indices), device=device, requires_grad=True)
        twin.train_both(indices, offsets, weights, None, sizes)


@pytest.mark.parametrize(
    "how", ["eager", "compiled", pytest.param("captured", marks=pytest.mark.gpu)]
)
def test_modules_share_one_output_and_all_train(how, device):
    if how == "captured" and device == "cpu":
        pytest.skip("only a GPU has graphs")
    torch.compiler.reset()
    modules = [build(SHAPES, device), build([(9, 3)], device, pooling_mode=PoolingMode.MEAN)]
    twins, sizes = [Twin(module) for module in modules], [SIZES, [[1, 2, 3]]]
    batches = [batch_for(module, size) for module, size in zip(modules, sizes, strict=True)]
    # Rank by rank: the blocks of the first module, then that of the second. One value is spare.
    starts = [
        torch.tensor(s, device=device) for s in ([[0, 24], [35, 35], [57, 97]], [[32], [51], [105]])
    ]
    places = [
        [*range(32), *range(35, 51), *range(57, 105)],
        [32, 33, 34, *range(51, 57), *range(105, 114)],
    ]

    def forward(buffer):
        for module, batch, size, start in zip(modules, batches, sizes, starts, strict=True):
            buffer = module(*batch, None, None, size, vbe_output=buffer, vbe_output_offsets=start)
        return buffer

    buffer, grad = torch.full((115,), 7.0, device=device), torch.randn(115, device=device)
    if how == "captured":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = forward(buffer)
            output.backward(grad)
        graph.replay()
    else:
        output = (torch.compile(forward, fullgraph=True) if how == "compiled" else forward)(buffer)
        output.backward(grad)
    assert output is buffer
    assert output[-1] == 7
    for twin, batch, size, place in zip(twins, batches, sizes, places, strict=True):
        assert_close(output[place], twin.step(*batch, grad[place], None, None, size))
        twin.assert_same_state()


@pytest.mark.parametrize("start", [-1, 5, 2**62])
def test_a_block_outside_the_buffer_is_an_error(device, start):
    module = build([(3, 4)], device)
    memory, batch = torch.zeros(16, device=device), batch_for(module, 1)
    with pytest.raises(RuntimeError, match=f"puts 4 elements at {start}, but vbe_output has 8"):
        module(
            *batch,
            None,
            None,
            [[1]],
            vbe_output=memory[4:12],
            vbe_output_offsets=torch.tensor([[start]]),
        )
        check_errors()
    assert not memory.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size_per_feature_per_rank": [[8]]}, r"its lists have the lengths \[1\]"),
        ({"batch_size_per_feature_per_rank": [[4, 4], [8]]}, r"the lengths \[2, 1\]"),
        ({"batch_size_per_feature_per_rank": [[8], [9]]}, "adds up to 17 bags, but offsets has 17"),
        ({"batch_size_per_feature_per_rank": [[17], [-1]]}, "per_rank holds -1"),
        ({"vbe_output": torch.empty(99)}, "go together"),
        (
            {
                "batch_size_per_feature_per_rank": SIZES,
                "vbe_output": torch.empty(99),
                "vbe_output_offsets": torch.zeros(2, 3).long(),
            },
            r"must have shape \[3, 2\]",
        ),
        ({"per_sample_weights": torch.ones(1)}, r"per_sample_weights has shape \[1\]"),
    ],
)
def test_bad_arguments(arguments, message):
    module = build(SHAPES)
    with pytest.raises((ValueError, RuntimeError), match=message):
        module(*batch_for(module, SIZES), **arguments)


@pytest.mark.parametrize("starts", [[0, 3], [7, 0], [2, 2]], ids=str)
def test_blocks_of_a_shared_output_must_not_overlap(device, starts):
    module, sizes = build([(3, 4), (3, 8)], device), [[1], [1]]
    shared = {
        "vbe_output": torch.zeros(16, device=device),
        "vbe_output_offsets": torch.tensor([starts]),
    }
    with pytest.raises(RuntimeError, match=f"overlap at {starts[0]} and {starts[1]}"):
        module(*batch_for(module, sizes), None, None, sizes, **shared)
        check_errors()


def test_it_needs_pooling():
    module = build([(3, 4)], pooling_mode=PoolingMode.NONE)
    with pytest.raises(RuntimeError, match="per_rank needs pooling_mode SUM or MEAN"):
        module(*batch_for(module, 2), batch_size_per_feature_per_rank=[[2]])
