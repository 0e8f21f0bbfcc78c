"""The modules' ops in the conformance suite. Each sample carries its own tables."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st
from tbe_reference import Lookups, updated
from tbe_twin import ADAM, FUSED, SGD, assert_close, batch_for, build

from oprack import tbe_training
from oprack.tbe_training import EmbOptimType, PoolingMode, SparseType
from oprack.tbe_training._arguments import (
    Batch,
    ForwardOptions,
    Gradient,
    OptimizerArguments,
    Tables,
)
from oprack.tbe_training._fakes import split_groups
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


def positions_in(op, *names):
    given = [argument.name for argument in getattr(torch.ops.oprack, op).default._schema.arguments]
    return tuple(given.index(name) for name in names if name in given)


class TableOp(Conformance):
    package = tbe_training
    differentiable = None
    groups = (Tables, Batch, Gradient)
    trusted_arguments = ("features", "layout", "widths", "optimizer", "labels", "hyperparameters")
    compare = staticmethod(assert_close)

    def positions(self, *names):
        return positions_in(self.name, *names)

    @property
    def index_arguments(self):
        return self.positions("indices", "offsets", "feature_requires_grad")

    @property
    def contiguous_arguments(self):
        names = "weights", "features", "labels", "hyperparameters", "momentum1", "momentum2", "step"
        return self.positions(*names)

    def test_the_groups_follow_the_schema(self):
        fields = [field for group in self.groups for field in group._fields]
        assert self.positions(*fields) == tuple(range(len(fields)))

    def reference(self, *arguments):
        return self.of_groups(*split_groups(arguments, *self.groups))

    def suits(self, case):
        return True

    def make(self, case, dtypes=(torch.int32, torch.int32)):
        module = build(case.shapes, stochastic_rounding=False, **case.options)
        for state in module.split_optimizer_states():
            for values in state:
                values.uniform_()
        indices, offsets = batch_for(module, case.size, case.longest, dtypes)
        sizes = None if isinstance(case.size, int) else case.size
        weights = torch.randn(len(indices)) if case.weighted else None
        tables, batch = module._tables(), module._batch(indices, offsets, weights, sizes)
        tables = tables._replace(weights=tables.weights.detach(), layout=list(tables.layout))
        grad = torch.randn(Lookups(tables, batch).shape).to(module._settings.output_dtype)
        gradient = Gradient(grad, module._hyperparameters)
        return (*tables, *batch, *self.own_arguments(module, batch, gradient))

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
            for message, name, change in [
                ("weights must be float32, float16 or bfloat16", "weights", lambda t: t.double()),
                ("weights must be 312 contiguous values", "weights", lambda t: t.flatten()[1:]),
                ("indices must be int32 or int64, but is float32", "indices", lambda t: t.float()),
                ("indices must be 1-D", "indices", lambda t: t[None]),
                (
                    "offsets must have 3 * batch + 1 elements, but has 18",
                    "offsets",
                    lambda t: t[1:],
                ),
                ("offsets must have 3 * batch + 1 elements, but has 0", "offsets", lambda t: t[:0]),
            ]
            for position in self.positions(name)
        ]


class TestForward(TableOp):
    name = "_tbe_forward"
    groups = (Tables, Batch, ForwardOptions)
    mutated_arguments = positions_in(name, "bad_count")

    def own_arguments(self, module, batch, gradient):
        dtype = gradient.grad_output.dtype
        return ForwardOptions(gradient.hyperparameters, module.bounds_check_warning, dtype, False)

    def of_groups(self, tables, batch, options):
        lookups = Lookups(tables, batch)
        count = options.bad_count + lookups.bad_count()
        return lookups.output().to(options.output_dtype), options.hyperparameters, count


class TestUpdate(TableOp):
    name = "_tbe_update"
    groups = (Tables, Batch, Gradient, OptimizerArguments)
    trusted_arguments = (*TableOp.trusted_arguments, "step")
    mutated_arguments = positions_in(name, "weights", "momentum1", "momentum2", "step")

    def own_arguments(self, module, batch, gradient):
        return *gradient, *module._optimizer_arguments(module.weights_host.dtype)

    of_groups = staticmethod(updated)


class TestSampleGradient(TableOp):
    name = "_tbe_sample_gradient"
    traced_samples = 1

    def suits(self, case):
        return case.options.get("pooling_mode") != PoolingMode.NONE

    def draw_case(self, draw):
        return super().draw_case(draw, [PoolingMode.SUM, PoolingMode.MEAN])

    def own_arguments(self, module, batch, gradient):
        return *gradient, (torch.arange(len(module.feature_table_map)) != 1).int()

    def of_groups(self, tables, batch, gradient, wanted):
        lookups = Lookups(tables, batch, backward=True)
        result = lookups.gradients(gradient)[1]
        result[lookups.positions[wanted[lookups.bag_features[lookups.bags]] == 0]] = 0
        return result.float()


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

    def own_arguments(self, module, batch, gradient):
        return *gradient, min(len(batch.indices), len(module.weights_host))

    def of_groups(self, tables, batch, gradient, capacity):
        lookups = Lookups(tables, batch, backward=True)
        dense = lookups.gradients(gradient)[0].view(-1, lookups.features[0][3])
        used = [first + lookups.used(first) for _, first, _, _ in lookups.table_shapes()]
        used = torch.cat([torch.arange(0), *used])
        spare = capacity - len(used)
        values = torch.cat([dense[used], dense.new_zeros(spare, dense.shape[1])])
        rows = torch.cat([used, used.new_full([spare], used[0] if len(used) else 0)])
        return rows, values.to(tables.weights.dtype)

    def assert_close(self, actual, expected):
        """The rows may come in any order."""
        (rows, values), (their_rows, their_values) = actual, expected
        assert set(rows.tolist()) == set(their_rows.tolist())
        assert values.shape == their_values.shape
        shape = 1 + max(rows.tolist(), default=0), values.shape[1]
        summed = [
            torch.zeros(shape, dtype=v.dtype).index_add(0, r.cpu(), v.cpu())
            for r, v in (actual, expected)
        ]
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
        target, starts = target.clone(), starts.flatten().tolist()
        packed, buffer = (target, source) if gather else (source, target)
        for block, start in zip(packed.view(-1).split(sizes) if sizes else [], starts, strict=True):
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
