import io
import pickle
import random

import pytest
import torch
from hypothesis import strategies as st

from oprack import permute_embeddings
from oprack.permute_embeddings import (
    Regroup,
    kt_regroup_arguments,
    permute_multi_embedding,
    permute_multi_embedding_function,
    regroup_keyed_tensor,
)
from oprack.testing import FLOATS, AgainstFbgemm, BadInput, assert_same_bits, to_device
from oprack.testing.tensors import poisoned_allocations

KEYS, LENGTHS = [["a", "b"], ["c", "unused"]], [[4, 8], [12, 4]]
GROUPS = [["a", "c", "a"], ["b", "a"]]


def pooled(batch, lengths, dtype=torch.float32):
    return [(torch.randn(batch, sum(widths)) * 4).to(dtype) for widths in lengths]


def named(batch, dtype=torch.float32):
    return pooled(batch, LENGTHS, dtype), KEYS, LENGTHS, GROUPS


def shuffled(batch, features, widths, dtype=torch.float32, inputs=3, outputs=2):
    """Most features are used once, some several times and some never."""
    rng = random.Random(int(torch.randint(2**30, ())))
    names = [f"f{i}" for i in range(features)]
    keys = [names[i::inputs] for i in range(inputs)]
    lengths = [rng.choices(widths, k=len(part)) for part in keys]
    used = rng.sample(names, features - features // 8) + rng.choices(names, k=features // 3)
    rng.shuffle(used)
    return pooled(batch, lengths, dtype), keys, lengths, [used[i::outputs] for i in range(outputs)]


REGROUPINGS = {
    "repeats": lambda: named(5),
    "bfloat": lambda: named(19, torch.bfloat16),
    "several-tiles": lambda: shuffled(70, 40, (64, 128, 700)),
    "narrow-half": lambda: shuffled(33, 300, (4, 8, 12, 20), torch.float16),
    "odd-widths": lambda: shuffled(9, 50, (0, 1, 3, 7), torch.bfloat16),
    "many-tensors": lambda: shuffled(3, 200, (2, 4), inputs=150, outputs=40),
    "tall": lambda: named(5000),
    "no-rows": lambda: named(0),
    "empty-group": lambda: (pooled(2, LENGTHS), KEYS, LENGTHS, [[], ["b"]]),
}


def draw_regrouping(draw):
    widths = draw(
        st.lists(st.integers(0, 9) | st.sampled_from([16, 64, 600]), min_size=1, max_size=3)
    )
    batch, features, inputs, outputs = (draw(st.integers(1, top)) for top in (40, 30, 5, 4))
    return shuffled(batch, features, widths, draw(st.sampled_from(FLOATS)), inputs, outputs)


def regroup_reference(embs, keys, lengths, groups):
    parts = {
        name: part
        for tensor, names, widths in zip(embs, keys, lengths, strict=True)
        for name, part in zip(names, tensor.double().split(widths, dim=1), strict=True)
    }
    nothing = torch.cat([tensor[:, :0].double() for tensor in embs], 1)
    return [torch.cat([nothing, *map(parts.get, group)], 1).to(embs[0].dtype) for group in groups]


def planned(embs, keys, lengths, groups):
    return embs, *kt_regroup_arguments(embs[0], keys, lengths, groups)


def reversed_plan(embs, permutes, in_shapes, out_shapes, out_lengths):
    grads = pooled(len(embs[0]), [[width] for width in out_lengths], embs[0].dtype)
    return grads, permutes, out_shapes, in_shapes, in_shapes.tolist(), True


def permute_reference(embs, permutes, in_shapes, out_shapes, out_lengths, reverse=False):
    wide = [tensor.double() for tensor in embs]
    nothing = sum(tensor[:, :0].sum() for tensor in wide)  # Ties unused inputs into the graph.
    outputs = [wide[0].new_zeros(len(embs[0]), width) + nothing for width in out_lengths]
    for i, o, i_column, o_column, width, _ in permutes.reshape(-1, 6).tolist():
        if reverse:
            i, o, i_column, o_column = o, i, o_column, i_column
        outputs[o][:, o_column : o_column + width] += wide[i][:, i_column : i_column + width]
    return [output.to(embs[0].dtype) for output in outputs]


def uses_every_column(embs, permutes):
    """FBGEMM leaves the gradients of unused keys uninitialised."""
    used = {(i, column, width) for i, _, column, _, width, _ in permutes.tolist()}
    return sum(width for *_, width in used) == sum(tensor.shape[1] for tensor in embs)


class TestPermuteMultiEmbedding(AgainstFbgemm):
    package = permute_embeddings
    name = "permute_multi_embedding"
    index_arguments = (1, 2, 3)
    reference = staticmethod(permute_reference)

    def samples(self):
        return {name: lambda make=make: planned(*make()) for name, make in REGROUPINGS.items()}

    def draw(self, draw):
        return planned(*draw_regrouping(draw))

    def fbgemm_gradient_is_right(self, embs, permutes, *rest):
        """It leaves the gradients of unused keys uninitialized."""
        return uses_every_column(embs, permutes)

    def bad_arguments(self):
        (a, b), permutes, ins, outs, widths = planned(*named(3))
        plan = (permutes, ins, outs, widths)
        return [
            BadInput("pooled_embs must hold at least one tensor", ([], *plan)),
            BadInput("pooled_embs[1] must be float32, but is float16", ([a, b.half()], *plan)),
            BadInput("pooled_embs[1] has shape [2, 16], but", ([a, b[1:]], *plan)),
            BadInput("pooled_embs[0] must be 2-D", ([a[0], b], *plan)),
            BadInput(
                "permutes must have shape [P, 6]", ([a, b], permutes[:, :5], ins, outs, widths)
            ),
            BadInput("in_shapes has shape [1], but", ([a, b], permutes, ins[:1], outs, widths)),
            BadInput("out_lengths holds 1 widths", ([a, b], permutes, ins, outs, [20])),
            BadInput("out_lengths[1] is negative: -1", ([a, b], permutes, ins, outs, [20, -1])),
        ]

    def bad_contents(self):
        def case(message, second_row, result, in_width=4, out_width=4):
            t = torch.tensor
            permutes = t([[0, 0, 2, 0, 2, 0], second_row])
            arguments = ([t([[1.0, 2, 3, 4]])], permutes, t([in_width]), t([out_width]), [4])
            return BadInput(message, arguments, [t([result], dtype=torch.float32)])

        good, missing = (
            [0, 0, 0, 2, 2, 0],
            "permutes[1] names a tensor or columns that do not exist",
        )
        without_rows = case(missing, [1, 0, 0, 2, 2, 0], []).arguments[1:]
        return [
            case(missing, [1, 0, 0, 2, 2, 0], [3, 4, 0, 0]),
            case(missing, [0, -1, 0, 2, 2, 0], [3, 4, 0, 0]),
            case(missing, [0, 0, 3, 2, 2, 0], [3, 4, 0, 0]),
            case(missing, [0, 0, 0, 3, 2, 0], [3, 4, 0, 0]),
            case(missing, [0, 0, 0, 2, -1, 0], [3, 4, 0, 0]),
            case(missing, [0, 0, 2, 2, 2**63 - 1, 0], [3, 4, 0, 0]),
            case("permutes[0] and permutes[1] write the same", [0, 0, 0, 1, 2, 0], [3, 0, 2, 0]),
            case("in_shapes[0] is 5, but that input has 4", good, [3, 4, 1, 2], in_width=5),
            case("out_shapes[0] is 3, but out_lengths has 4", good, [3, 4, 1, 2], out_width=3),
            BadInput(missing, ([torch.ones(0, 4)], *without_rows), [torch.ones(0, 4)]),
        ]


class TestPermuteFunction(TestPermuteMultiEmbedding):
    name = "permute_multi_embedding_function"
    differentiable = False

    def samples(self):
        forward = super().samples()
        backward = {
            name: lambda make=make: reversed_plan(*make()) for name, make in forward.items()
        }
        return {"forward": forward["repeats"], **backward}

    def draw(self, draw):
        arguments = super().draw(draw)
        return reversed_plan(*arguments) if draw(st.booleans()) else arguments

    def for_fbgemm(self, embs, permutes, in_shapes, out_shapes, out_lengths, reverse=False):
        if reverse and not uses_every_column(pooled(0, [[w] for w in out_lengths]), permutes):
            return None
        return [x.round() for x in embs], permutes, in_shapes, out_shapes, out_lengths, reverse

    def bad_arguments(self):
        integers = reversed_plan(*planned(*named(3, torch.int32)))
        return [
            *super().bad_arguments(),
            BadInput("with reverse=True, pooled_embs must be", integers),
        ]


BAD_NAMES = [
    ("groups[1] names 'z', which is not in keys", (KEYS, LENGTHS, [["a"], ["z"]])),
    ("lengths must give one width per key", (KEYS, [[12], [12, 4]], GROUPS)),
    ("lengths gives 'a' the negative width -4", (KEYS, [[-4, 16], [12, 4]], GROUPS)),
]


class TestRegroupKeyedTensor(AgainstFbgemm):
    package = permute_embeddings
    name = "regroup_keyed_tensor"
    reference = staticmethod(regroup_reference)
    draw = staticmethod(draw_regrouping)

    def samples(self):
        return REGROUPINGS

    def fbgemm_gradient_is_right(self, *arguments):
        return uses_every_column(*planned(*arguments)[:2])

    def bad_arguments(self):
        (a, b), *names = named(3)
        return [
            BadInput("pooled_embs[1] has shape [3, 12], but lengths[1]", ([a, a], *names)),
            BadInput("pooled_embs has 1 tensors for 2 lengths", ([a], *names)),
            *(BadInput(message, ([a, b], *bad)) for message, bad in BAD_NAMES),
        ]


class TestRegroupArguments(AgainstFbgemm):
    package = permute_embeddings
    name = "kt_regroup_arguments"

    def samples(self):
        return {
            name: lambda make=make: (torch.ones(2), *make()[1:])
            for name, make in REGROUPINGS.items()
        }

    def draw(self, draw):
        return torch.ones(2), *draw_regrouping(draw)[1:]

    def reference(self, embs, keys, lengths, groups):
        width = {
            k: w for ks, ws in zip(keys, lengths, strict=True) for k, w in zip(ks, ws, strict=True)
        }
        order = [name for group in groups for name in group]
        rows = []
        for o, group in enumerate(groups):
            for at, name in enumerate(group):
                i = next(i for i, names in enumerate(keys) if name in names)
                row, first = len(rows), order.index(name)
                following = [*order, name].index(name, row + 1)
                link = 0 if order.count(name) == 1 else following if row == first else -following
                columns = sum(lengths[i][: keys[i].index(name)]), sum(map(width.get, group[:at]))
                rows.append([i, o, *columns, width[name], link])
        out_lengths = [sum(map(width.get, group)) for group in groups]
        tables = (rows, [sum(widths) for widths in lengths], out_lengths)
        permutes, *shapes = (torch.tensor(table, dtype=torch.int32) for table in tables)
        return [permutes.view(-1, 6), *shapes]

    def bad_arguments(self):
        too_wide = ("more than int32 holds", ([["a"]], [[2**31]], [["a"]]))
        return [BadInput(message, (torch.ones(2), *bad)) for message, bad in [*BAD_NAMES, too_wide]]


def test_plan_has_fbgemms_layout():
    plan = kt_regroup_arguments(torch.ones(1), [["a", "b"], ["c"]], [[1, 2], [3]], GROUPS)
    assert plan[0].tolist() == [
        [0, 0, 0, 0, 1, 2],
        [1, 0, 0, 1, 3, 0],
        [0, 0, 0, 4, 1, -4],
        [0, 1, 1, 0, 2, 0],
        [0, 1, 0, 2, 1, -5],
    ]
    assert (plan[1].tolist(), plan[2].tolist(), plan[3]) == ([3, 3], [5, 3], [5, 3])
    with pytest.raises(IndexError):
        torch.ops.oprack.kt_regroup_arguments(torch.ones(1), KEYS, LENGTHS, [["z"]])


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.float64, torch.complex128]
)
def test_forward_copies_any_dtype(device, dtype):
    embs, *names = shuffled(11, 30, (1, 3, 16))
    embs = [tensor.abs().floor() for tensor in embs]
    actual = regroup_keyed_tensor([tensor.to(device, dtype) for tensor in embs], *names)
    assert_same_bits(actual, [tensor.to(dtype) for tensor in regroup_reference(embs, *names)])


@pytest.mark.parametrize("api", [permute_embeddings, torch.ops.oprack], ids=["functions", "ops"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_model_exports_with_a_dynamic_batch(device, dtype, api):
    class Model(torch.nn.Module):
        def forward(self, embs):
            plan = api.kt_regroup_arguments(embs[0], KEYS, LENGTHS, GROUPS)
            return [
                *api.permute_multi_embedding(embs, *plan),
                *api.permute_multi_embedding_function(embs, *plan),
                *api.regroup_keyed_tensor(embs, KEYS, LENGTHS, GROUPS),
            ]

    batch = {0: torch.export.Dim("batch")}
    example = (to_device(pooled(4, LENGTHS, dtype), device),)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), example, dynamic_shapes=([batch, batch],)), file)
    loaded = torch.export.load(file).module()
    for size in (2, 37):
        embs, *names = named(size, dtype)
        assert_same_bits(loaded(to_device(embs, device)), regroup_reference(embs, *names) * 3)


def test_module_regroups_and_trains(device):
    embs, *names = named(6)
    ours, theirs = (
        [x.to(where).requires_grad_() for x in to_device(embs, "cpu")] for where in (device, "cpu")
    )
    results = Regroup(*names).to(device)(ours), regroup_reference(theirs, *names)
    assert_same_bits(*results)
    for groups in results:
        sum(group.sum() for group in groups).backward()
    assert_same_bits([x.grad for x in ours], [x.grad for x in theirs])


def test_module_keeps_its_plan_through_casts_meta_and_pickling(device):
    embs, *names = named(6)
    with torch.device("meta"):
        module = Regroup(*names)
    assert [x.shape for x in module(to_device(embs, "meta"))] == [(6, 20), (6, 12)]
    module = pickle.loads(pickle.dumps(module.to_empty(device=device)))
    plan = module.permutes
    assert module.to_empty(device=device).type(torch.float16).permutes is plan
    assert not module.state_dict()
    assert_same_bits(module(to_device(embs, device)), regroup_reference(embs, *names))


def test_module_compiles_and_exports_without_planning_again(device):
    module = Regroup(KEYS, LENGTHS, GROUPS, device=device)
    batch = {0: torch.export.Dim("batch")}
    example = (to_device(pooled(4, LENGTHS), device),)
    program = torch.export.export(module, example, dynamic_shapes=([batch, batch],))
    assert "_int32_constant" not in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    embs, *names = named(37)
    for traced in (torch.export.load(file).module(), torch.compile(module, fullgraph=True)):
        assert_same_bits(traced(to_device(embs, device)), regroup_reference(embs, *names))


def test_module_refuses_unknown_names():
    with pytest.raises(IndexError, match=r"Regroup: groups\[0\] names 'z'"):
        Regroup(KEYS, LENGTHS, [["z"]])


@pytest.mark.parametrize("widths", [(8, 8, 16), (4, 8, 12), (2, 6), (1, 3, 8)])
def test_many_narrow_features(device, widths):
    """Enough rows to be staged, with repeated and unused keys, and a column that nothing covers."""
    embs, keys, lengths, groups = shuffled(2501, 600, widths, torch.float16, inputs=2)
    for part, tensor in zip(lengths, embs, strict=True):  # Staging needs 4-byte rows.
        part[-1] += tensor.shape[1] % 2
    embs, permutes, *shapes = planned(pooled(2501, lengths, torch.float16), keys, lengths, groups)
    arguments = embs, permutes[1:], *shapes
    with poisoned_allocations():
        actual = permute_multi_embedding(*to_device(arguments, device))
    assert_same_bits(actual, permute_reference(*arguments))


@pytest.mark.gpu
def test_bad_plans_of_many_narrow_features():
    x = torch.ones(4096, 2048, dtype=torch.float16, device="cuda")
    names = [f"f{i}" for i in range(512)]
    permutes, *shapes = kt_regroup_arguments(x, [names], [[4] * 512], [names])
    for row, message, zeros in [
        ([0, 0, 2048, 28, 4, 0], r"permutes\[7\] names a tensor or columns", range(28, 32)),
        ([0, 0, 0, 30, 4, 0], r"permutes\[7\] and permutes\[8\] write the same", [28, 29, 32, 33]),
    ]:
        permutes[7] = torch.tensor(row)
        (result,) = permute_multi_embedding([x], permutes, *shapes)
        with pytest.raises(RuntimeError, match=message):
            permute_embeddings.check_errors()
        assert (result != 1).any(0).nonzero().flatten().tolist() == list(zeros)
        assert not result[:, zeros].any()


@pytest.mark.large
def test_more_than_2_31_elements(device):
    x = torch.rand(2**18 + 3, 2, device=device).bfloat16().repeat_interleave(2**12, dim=1)
    plan = kt_regroup_arguments(x, [["a", "b"]], [[2**12, 2**12]], [["b", "a"]])
    (out,) = permute_multi_embedding([x], *plan)
    assert torch.equal(out[:, [0, -1]], x[:, [-1, 0]])
    assert torch.equal(permute_multi_embedding_function([out], *plan, reverse=True)[0], x)
