"""The modules' ops in the conformance suite. Each sample carries its own tables."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from tbe_twin import ADAM, FUSED, SGD, Twin, assert_close, batch_for, build

from oprack import tbe_training
from oprack.tbe_training import BoundsCheckMode, EmbOptimType, PoolingMode, SparseType
from oprack.testing import INDICES, BadInput, Conformance


class Case(NamedTuple):
    shapes: list
    size: object  # The batch size, or a variable batch's sizes.
    longest: int
    options: dict
    weighted: bool = False


MEAN, UNPOOLED = {"pooling_mode": PoolingMode.MEAN}, {"pooling_mode": PoolingMode.NONE}
FP16, BF16 = SparseType.FP16, SparseType.BF16
LAMB = {"optimizer": EmbOptimType.LAMB}
SAMPLES = {
    "shared-and-mixed": Case([(9, 8), (20, 12)], 6, 4, {"feature_table_map": [0, 0, 1]}),
    "variable-batch": Case([(30, 16), (9, 4)], [[3, 0, 5], [2, 4, 2]], 3, MEAN | LAMB, True),
    "sgd-mean": Case([(30, 16)], 5, 3, {"optimizer": SGD, **MEAN}),
    "hot-rows": Case([(3, 128), (500, 128)], 700, 30, {}),
    "hot-narrow-rows": Case([(2, 16), (5000, 4)], 3000, 9, {"optimizer": SGD}, True),
    "width-32": Case([(100, 32)], 300, 20, MEAN),
    "width-64": Case([(100, 64), (10, 36)], 300, 20, {}),
    "width-256": Case([(40, 256), (9, 132)], 100, 20, {}),
    "width-512": Case([(40, 512)], 100, 20, MEAN),
    "wide": Case([(7, 8192), (30, 600)], 40, 20, {}, True),
    "odd-widths": Case([(11, 1), (50, 7), (6, 301)], 90, 12, MEAN),
    "odd-narrow-widths": Case([(11, 1), (50, 7)], 90, 12, {"weights_precision": BF16}, True),
    "fp16": Case([(60, 64), (9, 8)], 50, 12, {"weights_precision": FP16, "output_dtype": BF16}),
    "bf16": Case([(60, 12)], 50, 12, {"weights_precision": BF16, "output_dtype": FP16}, True),
    "unpooled": Case([(50, 128), (7, 128)], 30, 9, UNPOOLED | {"optimizer": ADAM}),
    "unpooled-odd": Case([(50, 37)], 30, 9, UNPOOLED | {"weights_precision": FP16}),
    "unpooled-wide": Case([(20, 1000)], 9, 9, UNPOOLED | {"output_dtype": BF16}),
    "no-samples": Case([(5, 4)], 0, 3, {}),
    "no-ids": Case([(5, 4)], 4, 0, {}, True),
    "no-ids-unpooled": Case([(5, 4)], 4, 0, UNPOOLED),
    "no-rows": Case([(0, 4), (6, 8), (0, 8)], 9, 3, {}),
}


def flat(parts, dtype=torch.float32):
    return torch.cat([part.detach().flatten() for part in parts]).to(dtype)


class TableOp(Conformance):
    package = tbe_training
    differentiable = None
    index_arguments = (3, 4)
    contiguous_arguments = (0, 1, 7)
    trusted_arguments = ("features", "layout", "widths", "optimizer", "labels")
    compare = staticmethod(assert_close)

    def suits(self, case):
        return True

    def make(self, case, dtypes=(torch.int32, torch.int32)):
        module = build(case.shapes, stochastic_rounding=False, **case.options)
        for state in module.split_optimizer_states():
            for values in state:
                values.uniform_()
        indices, offsets = batch_for(module, case.size, case.longest, dtypes)
        sizes = None if isinstance(case.size, int) else case.size
        batch = module._batch(indices, offsets, None, sizes)
        weights = torch.randn(len(indices)) if case.weighted else None
        output = Twin(module).forward(indices, offsets, sizes=sizes)
        self.made = made = SimpleNamespace(
            module=module,
            tables=module._tables(),
            weights=weights,
            others=(weights, None, sizes),
            variable=(list(batch.batch_sizes), list(batch.widths)),
            grad=torch.randn(output.shape).to(module._settings.output_dtype),
        )
        shared = (
            module.weights_host.detach(),
            module._features,
            list(module._settings.layout),
            indices,
            offsets,
            int(module.pooling_mode),
            int(BoundsCheckMode.WARNING),
        )
        return (*shared, *self.own_arguments(made, len(indices)))

    def samples(self):
        cases = {name: case for name, case in SAMPLES.items() if self.suits(case)}
        return {name: lambda case=case: self.make(case) for name, case in cases.items()}

    def draw_case(self, draw, poolings=tuple(PoolingMode), one_width=False):
        pooling = draw(st.sampled_from(poolings))
        widths = (
            st.integers(1, 40) if draw(st.booleans()) else st.integers(1, 160).map(lambda n: 4 * n)
        )
        if one_width or pooling == PoolingMode.NONE:
            widths = st.just(draw(widths))
        shapes = draw(st.lists(st.tuples(st.integers(0, 60), widths), min_size=1, max_size=3))
        extra = draw(st.lists(st.integers(0, len(shapes) - 1), max_size=2))
        features = draw(st.permutations([*range(len(shapes)), *extra]))
        floats = st.sampled_from([SparseType.FP32, FP16, BF16])
        options = {
            "feature_table_map": features,
            "optimizer": draw(st.sampled_from(FUSED)),
            "pooling_mode": pooling,
            "weights_precision": draw(floats),
            "output_dtype": draw(floats),
            "gradient_clipping": draw(st.booleans()),
        }
        pooled, size = pooling != PoolingMode.NONE, draw(st.integers(0, 80))
        if pooled and draw(st.booleans()):
            size = torch.randint(size + 1, (len(features), draw(st.integers(1, 3)))).tolist()
        return Case(shapes, size, draw(st.integers(0, 40)), options, pooled and draw(st.booleans()))

    def draw(self, draw):
        return self.make(self.draw_case(draw), [draw(st.sampled_from(INDICES)) for _ in range(2)])

    def bad_arguments(self):
        good = self.make(Case([(9, 8), (30, 8)], 6, 4, {"feature_table_map": [0, 0, 1]}))
        return [
            BadInput(message, (*good[:position], change(good[position]), *good[position + 1 :]))
            for message, position, change in [
                ("weights must be float32, float16 or bfloat16", 0, lambda t: t.double()),
                ("weights must be 312 contiguous values", 0, lambda t: t.flatten()[1:]),
                ("indices must be int32 or int64, but is float32", 3, lambda t: t.float()),
                ("indices must be 1-D", 3, lambda t: t[None]),
                ("offsets must have 3 * batch + 1 elements, but has 18", 4, lambda t: t[1:]),
                ("offsets must have 3 * batch + 1 elements, but has 0", 4, lambda t: t[:0]),
            ]
        ]


class TestLookup(TableOp):
    name = "_tbe_lookup"
    mutated_arguments = (8,)

    def own_arguments(self, made, lookups):
        tables = made.tables
        return (
            tables.hyperparameters,
            tables.bad_count,
            made.grad.dtype,
            None,
            made.weights,
            *made.variable,
        )

    def reference(self, *arguments):
        output = Twin(self.made.module).forward(*arguments[3:5], *self.made.others)
        return output.to(self.made.grad.dtype), arguments[7], torch.tensor([0])


class TestUpdate(TableOp):
    name = "_tbe_update"
    mutated_arguments = (0, 10, 16, 18)
    contiguous_arguments = (0, 1, 7, 10, 16, 18, 20)

    def own_arguments(self, made, lookups):
        tables, number = made.tables, made.module._settings.optimizer
        return (
            tables.hyperparameters,
            made.grad,
            number,
            tables.state,
            None,
            made.weights,
            *made.variable,
            None,
            tables.state2,
            None,
            tables.step,
            None,
            tables.labels,
        )

    def reference(self, *arguments):
        twin = Twin(self.made.module)
        twin.step(*arguments[3:5], arguments[8], *self.made.others)
        states = map(flat, zip(*twin.states, strict=True))
        count = [] if arguments[18] is None else [torch.tensor([1])]
        return [flat(twin.tables, arguments[0].dtype), *states, *count]


class TestSampleGradient(TableOp):
    name = "_tbe_sample_gradient"
    index_arguments = (3, 4, 9)
    traced_samples = 1

    def suits(self, case):
        return case.options.get("pooling_mode") != PoolingMode.NONE

    def draw_case(self, draw):
        return super().draw_case(draw, [PoolingMode.SUM, PoolingMode.MEAN])

    def own_arguments(self, made, lookups):
        wanted = (torch.arange(len(made.module.feature_table_map)) != 1).int()
        return made.tables.hyperparameters, made.grad, wanted, None, *made.variable

    def reference(self, *arguments):
        twin, sizes = Twin(self.made.module), self.made.others[2]
        return twin.gradients(*arguments[3:5], arguments[8], None, arguments[9], sizes)[2].float()


class TestSparseGradient(TableOp):
    name = "_tbe_sparse_gradient"
    traced_samples = 1

    def suits(self, case):
        return len({width for _, width in case.shapes}) == 1

    def draw_case(self, draw):
        return super().draw_case(draw, one_width=True)

    def make(self, case, *dtypes):
        options = case.options | {"optimizer": EmbOptimType.NONE}
        return super().make(case._replace(options=options), *dtypes)

    def own_arguments(self, made, lookups):
        capacity = min(lookups, len(made.tables.weights))
        return made.tables.hyperparameters, made.grad, capacity, made.weights, *made.variable

    def reference(self, *arguments):
        twin = Twin(self.made.module)
        dense = torch.cat(twin.gradients(*arguments[3:5], arguments[8], *self.made.others)[1])
        used = torch.cat(twin.used).nonzero()[:, 0]
        spare = arguments[9] - len(used)
        values = torch.cat([dense[used], dense.new_zeros(spare, dense.shape[1])])
        return torch.cat([used, used[:1].repeat(spare)]), values.to(arguments[0].dtype)

    def assert_close(self, actual, expected):
        """The rows may come in any order."""
        (rows, values), (their_rows, their_values) = actual, expected
        assert set(rows.tolist()) == set(their_rows.tolist())
        summed = [
            torch.zeros(self.made.tables.weights.shape, dtype=v.dtype).index_add(
                0, r.cpu(), v.cpu()
            )
            for r, v in (actual, expected)
        ]
        assert values.shape == their_values.shape
        super().assert_close(*summed)


class TestCopyBlocks(Conformance):
    package = tbe_training
    name = "_tbe_copy_blocks"
    differentiable = None
    index_arguments = (2,)
    mutated_arguments = (0,)
    traced_samples = 1

    def make(self, sizes, gather, gap=4, dtype=torch.float32):
        order = torch.randperm(len(sizes))
        room = torch.tensor(sizes, dtype=torch.int64)[order] + gap
        starts = (room.cumsum(0) - room)[order.argsort()]
        packed, buffer = (torch.randn(count).to(dtype) for count in (sum(sizes), int(room.sum())))
        return (*((packed, buffer) if gather else (buffer, packed)), starts, sizes, gather)

    def samples(self):
        return {
            "scatter": lambda: self.make([8, 0, 24, 12], False),
            "gather": lambda: self.make([8, 0, 24, 12], True),
            "long": lambda: self.make([20_000, 9001, 3], False, 1, torch.bfloat16),
            "empty": lambda: self.make([0, 0], True, 0),
        }

    def draw(self, draw):
        sizes = draw(st.lists(st.integers(0, 9000), max_size=5))
        dtype = draw(st.sampled_from([torch.float32, torch.float16]))
        return self.make(sizes, draw(st.booleans()), draw(st.integers(0, 8)), dtype)

    def reference(self, target, source, starts, sizes, gather):
        target = target.clone()
        packed, buffer = (target, source) if gather else (source, target)
        for block, start in zip(packed.split(sizes) if sizes else [], starts.tolist(), strict=True):
            placed = buffer[start:][: len(block)]
            block.copy_(placed) if gather else placed.copy_(block)
        return target

    def bad_arguments(self):
        buffer, packed, starts, sizes, _ = self.make([4, 8], False)
        return [
            BadInput(
                "vbe_output must be float32, but is float16",
                (buffer.half(), packed, starts, sizes, False),
            ),
            BadInput("vbe_output must be 1-D", (buffer[None], packed, starts, sizes, False)),
            BadInput(
                "vbe_output_offsets must have 2 elements",
                (buffer, packed, starts[1:], sizes, False),
            ),
        ]
