"""The ops in the conformance suite. Each sample carries its own tables."""

import itertools

import pytest
import torch
from hypothesis import strategies as st
from quantized_tables import CASES, TYPES, assert_close, decoded, draw_case, inputs_of, look_up
from torch import tensor

from oprack import tbe_inference
from oprack.bench import offsets_of
from oprack.tbe_inference import BoundsCheckMode, PoolingMode, unpadded_row_size_in_bytes
from oprack.testing import AgainstFbgemm, BadInput, Conformance

IGNORE = int(BoundsCheckMode.IGNORE)


def table_at(data, start, rows, row_bytes, width, kind):
    stored = data[start : start + rows * row_bytes].view(rows, row_bytes)
    header = 0 if kind.is_float() else 4
    return decoded(stored[:, header:][:, : width * kind.bit_rate() // 8], stored[:, :header], kind)


def changed(arguments, position, value):
    return (*arguments[:position], value, *arguments[position + 1 :])


class LookupOp(Conformance):
    package = tbe_inference
    differentiable = False
    traced_samples = 1
    compare = staticmethod(assert_close)

    def samples(self):
        return {name: lambda case=case: self.make(*inputs_of(case)) for name, case in CASES.items()}

    def draw(self, draw):
        return self.make(*inputs_of(draw_case(draw)))

    def compare_accepted(self, arguments, actual, expected):
        """Unpooled, offsets that decrease leave it open which feature an id belongs to."""
        offsets, pooling = self.offsets_and_pooling(arguments)
        if pooling != PoolingMode.NONE or (offsets[1:] >= offsets[:-1]).all():
            expected = self.with_overflows(arguments, actual, expected)
            super().compare_accepted(arguments, actual, expected)


class TestForward(LookupOp):
    name = "_int_nbit_forward"
    index_arguments = (7, 8)
    mutated_arguments = (13,)
    contiguous_arguments = range(6)
    trusted_arguments = ("features", "formats", "labels", "layout", "bounds_mode")

    def make(self, m, *batch):
        buffers = m.weights_host, m.weights_uvm, m.index_remappings_array
        tables = *buffers, m._features, m._formats, m._labels, m._summary
        return *tables, *batch, m.pooling_mode, IGNORE, m.output_dtype, m.bounds_check_warning

    def offsets_and_pooling(self, arguments):
        return arguments[8], arguments[10]

    def reference(self, weights, _, __, features, formats, labels, layout, *rest):
        indices, offsets, factors, pooling, _, output_dtype, count = rest
        tables = []
        for start, table, rows, width, _ in features.tolist():
            kind, row_bytes = formats[table, :2].tolist()
            tables.append(table_at(weights.flatten(), start, rows, row_bytes, width, TYPES[kind]))
        return look_up(tables, indices, offsets, factors, pooling, output_dtype), count

    def test_any_layout(self, sample, device):
        super().test_any_layout(sample, device)
        moved = tuple(each.to(device) if torch.is_tensor(each) else each for each in sample)
        shifted = torch.cat([moved[0].new_zeros(1), moved[0]])[1:]
        self.check(sample, changed(moved, 0, shifted))

    def bad_arguments(self):
        plain = self.samples()["mixed"]()
        return [
            BadInput("contiguous values, but the 5 given are not", changed(plain, 0, plain[0][:5])),
            BadInput("offsets must have 7 * batch + 1", changed(plain, 8, plain[8][1:])),
            BadInput("per_sample_weights has shape [1]", changed(plain, 9, torch.ones(1))),
            BadInput("pooling_mode NONE needs tables of one width", changed(plain, 10, 2)),
            BadInput("output_dtype must be 0 (FP32)", changed(plain, 12, 2)),
        ]


class TestTracedLookup(LookupOp):
    name = "int_nbit_split_embedding_codegen_lookup_function"
    index_arguments = (2, 3, 5, 12, 13)
    contiguous_arguments = (0, 1)

    def make(self, m, indices, offsets, factors):
        specs = m.embedding_specs
        widest = [max((s[2] for s in specs if s[3] == kind), default=0) for kind in TYPES[::-1]]
        placements = torch.full_like(m.weights_tys, 3, dtype=torch.int32)
        # An empty buffer may be on any device, so this one is not empty.
        buffers = m.weights_host, torch.zeros(4, dtype=torch.uint8)
        tables = *buffers, placements, m._features[:, 0].clone(), m.weights_tys, m.D_offsets
        batch = indices, offsets, m.pooling_mode, factors
        return *tables, m.total_D, *widest, *batch, m.output_dtype, None, None, m.row_alignment

    def offsets_and_pooling(self, arguments):
        return arguments[13:15]

    def reference(self, near, far, placements, starts, kinds, columns, *rest):
        indices, offsets, pooling, factors, output_dtype, _, _, alignment = rest[6:]
        managed = [place in (1, 2) for place in placements.flatten().tolist()]
        starts, widths = starts.flatten().tolist(), columns.flatten().diff().tolist()
        tables = []
        for f, (start, width) in enumerate(zip(starts, widths, strict=True)):
            kind, data = TYPES[kinds.flatten()[f]], (far if managed[f] else near).flatten()
            row_bytes = -(-unpadded_row_size_in_bytes(width, kind) // alignment) * alignment
            later = (s for s, m in zip(starts[f:], managed[f:], strict=True) if m == managed[f])
            end = next((s for s in later if s != start), 0)
            rows = ((end if end > start else len(data)) - start) // row_bytes
            tables.append(table_at(data.byte(), start, rows, row_bytes, width, kind))
        return look_up(tables, indices, offsets, factors, pooling, output_dtype)

    def check_accepted(self, arguments):
        if not any(torch.is_tensor(each) and each.is_meta for each in arguments):
            super().check_accepted(arguments)

    def bad_arguments(self):
        plain = self.samples()["mixed"]()
        return [
            BadInput("FP8 tables are not supported", (*plain, 8)),
            BadInput("must have an entry for each feature", changed(plain, 5, plain[5][1:])),
            BadInput("row_alignment must be from 1 to 2^30", changed(plain, 19, 0)),
        ]

    def bad_contents(self):
        def case(position, feature, value):
            arguments = self.samples()["mixed"]()
            arguments[position][feature] = value
            message = f"the placement, offset, type or width of feature {min(feature, 6)} does not"
            return BadInput(message, arguments, torch.zeros(6, arguments[6]))

        return [case(2, 1, 4), case(3, 2, 10**6), case(4, 3, 5), case(5, 7, 10**6)]


def features_of(offsets, count, features):
    size = (len(offsets) - 1) // features
    return sum(
        (torch.arange(count) >= offsets[f * size] for f in range(1, features)),
        torch.zeros(count).long(),
    )


def ids_in(limits, size, longest, least=-1):
    lengths = torch.randint(longest + 1, (len(limits), size))
    counts = lengths.sum(1).tolist()
    ids = [torch.randint(least, limit, (n,)) for limit, n in zip(limits, counts, strict=True)]
    return torch.cat(ids), offsets_of(lengths)


class TestPrunedLookup(AgainstFbgemm):
    package = tbe_inference
    name = "pruned_array_lookup"
    index_arguments = (0, 1, 2, 3)
    traced_samples = 1

    def make(self, sizes, batch, longest):
        remappings = torch.randint(-1, 9, (sum(sizes),), dtype=torch.int32)
        ids = ids_in([size or 50 for size in sizes], batch, longest, least=0)
        return *ids, remappings, offsets_of(tensor(sizes))

    def samples(self):
        return {
            "three-features": lambda: self.make([20, 0, 7], 30, 9),
            "stray-ids": lambda: (
                tensor([-1, 2, 1, 5]),
                tensor([0, 4]),
                tensor([7, 8]),
                tensor([0, 2]),
            ),
            "no-ids": lambda: self.make([4], 3, 0),
        }

    def draw(self, draw):
        sizes = draw(st.lists(st.integers(0, 30), min_size=1, max_size=5))
        return self.make(sizes, draw(st.integers(1, 20)), 6)

    def for_fbgemm(self, indices, offsets, *rest):
        return indices.int(), offsets.int(), *rest

    def reference(self, indices, offsets, remappings, starts):
        features, rows = features_of(offsets, len(indices), len(starts) - 1), indices.tolist()
        for at, (feature, id) in enumerate(zip(features.tolist(), rows, strict=True)):
            if own := remappings[starts[feature] : starts[feature + 1]].tolist():
                rows[at] = own[id] if 0 <= id < len(own) else -1
        return tensor(rows, dtype=torch.int64).to(indices.dtype)

    def check_accepted(self, arguments):
        if (
            all(not each.is_meta for each in arguments)
            and (arguments[1].double().diff() >= 0).all()
        ):
            super().check_accepted(arguments)

    def bad_arguments(self):
        ids = tensor([0, 1])
        return [BadInput("describes no feature", (ids, ids, ids, ids[:1]))]

    def bad_contents(self):
        arguments = tensor([0]), tensor([0, 1]), tensor([7]), tensor([0, 2])
        return [
            BadInput("index_remappings_offsets gives feature 0 the range", arguments, tensor([-1]))
        ]


class TestBoundsCheck(Conformance):
    package = tbe_inference
    name = "bounds_check_indices"
    differentiable = None
    index_arguments = (0, 1, 2)
    mutated_arguments = (1, 4)
    trusted_arguments = ("bounds_check_mode", "offsets")
    traced_samples = 1

    def make(self, rows, batch, longest):
        ids = ids_in([count + 5 for count in rows], batch, longest, least=-3)
        return tensor(rows), *ids, IGNORE, tensor([0])

    def samples(self):
        return {
            "three-features": lambda: self.make([20, 0, 7], 30, 9),
            "many": lambda: self.make([20, 900], 3000, 30),
            "no-ids": lambda: self.make([4], 3, 0),
        }

    def draw(self, draw):
        rows = draw(st.lists(st.integers(0, 30), min_size=1, max_size=5))
        return self.make(rows, draw(st.integers(1, 20)), 6)

    def reference(self, rows, indices, offsets, mode, warning):
        limits = rows[features_of(offsets, len(indices), len(rows))]
        checked, last = indices.where((indices >= 0) & (indices < limits), -1), offsets[-1]
        if last < len(indices):  # The rest are padding, or in the last bag.
            if indices[last] == -1:
                checked[last:] = indices[last:]
            elif checked[last] == -1:
                checked[last] = -2
        return checked, warning

    def bad_arguments(self):
        plain = self.make([4], 3, 2)
        return [
            BadInput("B_offsets is not supported", (*plain, None, tensor([0, 3]))),
            BadInput("unknown bounds_check_mode 7", changed(plain, 3, 7)),
        ]


@pytest.mark.parametrize(("warning", "fatal"), itertools.product([1, 5], [0, 6]))
def test_the_bounds_check_counts_or_raises(device, warning, fatal):
    def check(mode):
        given = [tensor(each, device=device) for each in ([3, 9], [3, -1, 8, 9], [0, 2, 4], [0])]
        tbe_inference.bounds_check_indices(*given[:3], mode, given[3])
        tbe_inference.check_errors()
        return given[1].tolist(), int(given[3])

    with pytest.warns(UserWarning, match=r"bounds_check_indices: indices\[[03]\] is [39], outside"):
        assert check(warning) == ([-1, -1, 8, -1], 2)
    with pytest.raises(RuntimeError, match="outside"):
        check(fatal)
