"""The module's two ops in the conformance suite. Each sample carries its own tables."""

import torch
from hypothesis import strategies as st
from tbe_twin import ADAGRAD, SGD, Twin, assert_close, batch_for, build

from oprack import tbe_training
from oprack.tbe_training import BoundsCheckMode, PoolingMode
from oprack.testing import INDICES, BadInput, Conformance

MEAN = {"pooling_mode": PoolingMode.MEAN}
# Table shapes, batch size, longest bag, options.
SAMPLES = {
    "shared-and-mixed": ([(9, 8), (20, 12)], 6, 4, {"feature_table_map": [0, 0, 1]}),
    "sgd-mean": ([(30, 16)], 5, 3, {"optimizer": SGD, **MEAN}),
    "hot-rows": ([(3, 128), (500, 128)], 700, 30, {}),
    "hot-narrow-rows": ([(2, 16), (5000, 4)], 3000, 9, {"optimizer": SGD}),
    "width-32": ([(100, 32)], 300, 20, MEAN),
    "width-64": ([(100, 64), (10, 36)], 300, 20, {}),
    "width-256": ([(40, 256), (9, 132)], 100, 20, {}),
    "width-512": ([(40, 512)], 100, 20, MEAN),
    "slabs": ([(7, 8192), (30, 600)], 40, 20, {}),
    "odd-widths": ([(11, 1), (50, 7), (6, 301)], 90, 12, MEAN),
    "no-samples": ([(5, 4)], 0, 3, {}),
    "no-ids": ([(5, 4)], 4, 0, {}),
    "no-rows": ([(0, 4), (6, 8), (0, 8)], 9, 3, {}),
}


class TableOp(Conformance):
    package = tbe_training
    differentiable = None
    index_arguments = (3, 4)
    contiguous_arguments = (0, 1, 7, 10)
    compare = staticmethod(assert_close)

    def make(self, shapes, size, longest, options, dtypes=(torch.int32, torch.int32)):
        module = build(shapes, **options)
        if module.optimizer == ADAGRAD:
            module.momentum1_host.uniform_()
        self.twin = Twin(module)
        shared = (
            module.weights_host,
            module._features,
            list(module._settings.layout),
            *batch_for(module, size, longest, dtypes),
            int(module.pooling_mode),
            int(BoundsCheckMode.WARNING),
            module._hyperparameters,
        )
        return (*shared, *self.own_arguments(module, size))

    def samples(self):
        return {name: lambda spec=spec: self.make(*spec) for name, spec in SAMPLES.items()}

    def draw(self, draw):
        widths = (
            st.integers(1, 40) if draw(st.booleans()) else st.integers(1, 160).map(lambda n: 4 * n)
        )
        shapes = draw(st.lists(st.tuples(st.integers(0, 60), widths), min_size=1, max_size=3))
        extra = draw(st.lists(st.integers(0, len(shapes) - 1), max_size=2))
        options = {
            "feature_table_map": draw(st.permutations([*range(len(shapes)), *extra])),
            "optimizer": draw(st.sampled_from([SGD, ADAGRAD])),
            "pooling_mode": draw(st.sampled_from([PoolingMode.SUM, PoolingMode.MEAN])),
        }
        dtypes = [draw(st.sampled_from(INDICES)) for _ in range(2)]
        return self.make(
            shapes, draw(st.integers(0, 80)), draw(st.integers(0, 40)), options, dtypes
        )

    def bad_arguments(self):
        good = self.make(*SAMPLES["shared-and-mixed"])
        return [
            BadInput(message, (*good[:position], change(good[position]), *good[position + 1 :]))
            for message, position, change in [
                ("weights must be float32, but is float16", 0, lambda t: t.half()),
                ("weights must be 312 contiguous values", 0, lambda t: t[1:]),
                ("indices must be int32 or int64, but is float32", 3, lambda t: t.float()),
                ("indices must be 1-D", 3, lambda t: t[None]),
                ("offsets must have 3 * batch + 1 elements, but has 18", 4, lambda t: t[1:]),
                ("offsets must have 3 * batch + 1 elements, but has 0", 4, lambda t: t[:0]),
            ]
        ]


class TestLookup(TableOp):
    name = "_tbe_lookup"
    mutated_arguments = (8,)

    def own_arguments(self, module, size):
        return module.bounds_check_warning, torch.float32

    def reference(self, *arguments):
        return self.twin.forward(*arguments[3:5]).float(), arguments[7], torch.tensor([0])


class TestUpdate(TableOp):
    name = "_tbe_update"
    mutated_arguments = (0, 10)

    def own_arguments(self, module, size):
        grad = torch.randn(size, module.D_offsets[-1])
        return grad, module._settings.optimizer, getattr(module, "momentum1_host", None)

    def reference(self, *arguments):
        twin = Twin(self.twin.module)
        twin.step(*arguments[3:5], arguments[8])
        families = [twin.tables, twin.sums] if twin.sums else [twin.tables]
        return [torch.cat([part.flatten() for part in family]).float() for family in families]
