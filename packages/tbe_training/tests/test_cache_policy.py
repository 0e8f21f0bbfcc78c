"""What the cache admits and evicts, against a plain model; and its size."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tbe_cached import MIXED, SHAPES, Pair, build_cached
from tbe_twin import ADAGRAD, ADAM, SGD, build, name_of

from oprack.tbe_training._cache_layout import CachedTable, CacheOptions, plan_cache

WAYS, ROWS, ROW_BYTES = 32, 200, 3 * 4 * 4


def rows_in(module):
    """By set, the ids that it holds."""
    sets = module._cache.arguments.line_rows.view(-1, WAYS).tolist()
    return [{row for row in rows if row >= 0} for rows in sets]


def sets_of(device, rows, **options):
    """The set of each row, as an empty cache shows it."""
    module, found = build_cached(device, [(rows, 4)], **options), {}
    for ids in torch.arange(rows, device=device).split(WAYS):
        module.reset_cache_states()
        module.prefetch(ids, ids.new_tensor([0, len(ids)]))
        module(ids[:0], ids.new_zeros(2))
        found |= {row: number for number, held in enumerate(rows_in(module)) for row in held}
    return [found[row] for row in range(rows)]


class Model:
    """Least recently used within each set. Where rows tie, it follows the cache."""

    def __init__(self, set_of):
        self.set_of, self.now, self.last_used, self.dirty = set_of, 0, {}, set()
        self.requested = self.missed = self.read = self.written = 0

    def fill(self, ids, held_afterwards, prefetches):
        self.now += 1
        self.requested += 0 if prefetches else len(ids)
        for number, held in enumerate(held_afterwards):
            before = {row for row in self.last_used if self.set_of[row] == number}
            wanted = {row for row in ids if self.set_of[row] == number}
            assert held <= before | wanted and len(held) == min(WAYS, len(before | wanted))
            assert before & wanted <= held and len(held & wanted) == min(WAYS, len(wanted))
            oldest_kept = min((self.last_used[row] for row in held - wanted), default=math.inf)
            assert all(self.last_used[row] <= oldest_kept for row in before - held)
            self.missed += len((held if prefetches else wanted) - before)
            self.read += len(held - before)
            self.flush(before - held, evicts=True)
            self.last_used |= dict.fromkeys(held & wanted, self.now)

    def update(self, ids):
        self.dirty |= ids & self.last_used.keys()

    def flush(self, rows, evicts):
        self.written += len(self.dirty & rows)
        self.dirty -= rows
        for row in rows if evicts else ():
            self.last_used.pop(row, None)

    def statistics(self):
        return self.requested, self.missed, ROW_BYTES * self.read, ROW_BYTES * self.written


IDS = st.builds(
    lambda start, step, count, more: [(start + step * i) % ROWS for i in range(count)] + more,
    *(st.integers(0, ROWS), st.integers(0, 7), st.integers(0, 150)),
    st.lists(st.integers(0, ROWS - 1), max_size=9),
)
ACTIONS = ["step", "step", "forward", "backward", "prefetch", "flush", "reset", "load", "write"]


@settings(max_examples=60)
@given(
    st.integers(1, 4), st.lists(st.tuples(st.sampled_from(ACTIONS), IDS), min_size=8, max_size=25)
)
def test_generated_sequences(device, sets, actions):
    pair = Pair(device, [(ROWS, 4)], optimizer=ADAM, cache_sets=sets)
    modules, model = (pair.cached, pair.plain), Model(sets_of(device, ROWS, cache_sets=sets))
    pair.cached.cache_statistics(reset=True)
    every_row, pending = set(range(ROWS)), []
    for action, ids in actions:
        batch = [
            torch.tensor(each, dtype=torch.long, device=device) for each in (ids, [0, len(ids)])
        ]
        if action in ("step", "forward"):
            pending.append((set(ids), [module(*batch) for module in modules]))
            assert torch.equal(*pending[-1][1])
            model.fill(set(ids), rows_in(pair.cached), prefetches=False)
        if action in ("step", "backward") and pending:
            looked_up, outputs = pending.pop()
            sum(output.sum() for output in outputs).backward()
            model.update(looked_up)
        elif action == "prefetch":
            pair.cached.prefetch(*batch)
            model.fill(set(ids), rows_in(pair.cached), prefetches=True)
            pair.cached(batch[0][:0], batch[0].new_zeros(2))  # So that the next is not put off.
        elif action in ("flush", "reset"):
            (pair.cached.flush if action == "flush" else pair.cached.reset_cache_states)()
            model.flush(every_row, evicts=action == "reset")
        elif action == "load":
            state = build([(ROWS, 4)], device, optimizer=ADAM).state_dict()
            for module in modules:
                module.load_state_dict(state)
            model.flush(every_row, evicts=True)
        elif action == "write" and ids:
            pair.both(lambda module: module.split_embedding_weights()[0][ids[0] :][:40].add_(1))  # noqa: B023
            model.flush(set(range(ids[0], ids[0] + 40)), evicts=True)
        assert set().union(*rows_in(pair.cached)) == model.last_used.keys()
        assert pair.cached.cache_statistics() == model.statistics()
    pair.assert_same_state()


def test_sets_share_the_rows_evenly_and_so_do_ids_with_a_stride(device):
    set_of = torch.tensor(sets_of(device, 3200, cache_sets=16))
    assert set_of.bincount().tolist() == [200] * 16
    for stride in (2, 15, 16, 17, 32):
        assert set_of[::stride].bincount().max() < 2.5 * 200 / stride


def test_a_whole_cache_misses_each_row_once(device):
    module = build_cached(device, SHAPES, MIXED, cache_load_factor=1)
    indices = torch.cat([torch.arange(rows, device=device) for rows, _ in SHAPES])
    offsets = indices.new_tensor([0, 500, 570, 579, 879])
    for _ in range(4):
        module(indices, offsets).sum().backward()
    counts = module.cache_statistics(reset=True)
    assert (*counts, counts.hit_rate) == (3200, 800, 800 * 32, 0, 0.75)
    assert module.cache_statistics() == build(SHAPES).cache_statistics() == (0, 0, 0, 0)


@pytest.mark.parametrize(("optimizer", "states"), [(SGD, 0), (ADAGRAD, 0), (ADAM, 2)], ids=name_of)
def test_the_cache_keeps_to_the_budget_of_torchrecs_planner(device, optimizer, states):
    shapes, factor = [(20_000, 4), (30_000, 64), (10_000, 4)], 0.2
    module = build_cached(device, shapes, optimizer=optimizer, cache_load_factor=factor)
    held = module._cache.arguments._asdict()
    used = sum(t.nbytes for name, t in held.items() if t is not None and "stored" not in name)
    budget = sum(r * (factor * 4 * w * (1 + states) + 4 + 16 * factor) for r, w in shapes)
    assert 0.95 * budget < used <= budget


@given(
    st.lists(st.tuples(st.integers(0, 2**34), st.integers(1, 300)), min_size=1, max_size=6),
    st.floats(1e-6, 1),
    st.integers(0, 2**40),
)
def test_pools_do_not_overlap_and_shrink_to_fit(shapes, factor, free):
    rows, tables = [rows for rows, _ in shapes], [CachedTable(0, 0, width) for _, width in shapes]
    wanted = CacheOptions(tuple(range(len(shapes))), factor, 1000)
    layout = plan_cache(tables, rows, wanted, 4, free + 1000)
    lines = values = 0
    for first_line, sets, width, origin in sorted(
        {(t.first_line, t.sets, t.width, t.origin) for t in layout.tables}
    ):
        assert sets > 0 and (first_line, origin + first_line * width) == (lines, values)
        lines, values = lines + WAYS * sets, values + WAYS * sets * width
    assert (layout.entries, layout.lines, layout.values) == (sum(rows), lines, values)
    assert lines < 2**31
    rounding = sum(WAYS * (4 * width + 13) for _, width in shapes)
    assert 4 * values + 13 * lines <= max(free - 4 * sum(rows), 0) + rounding


def test_the_placements_are_fbgemms():
    module = build(SHAPES, MIXED, optimizer=ADAM, device="meta")
    assert module._descriptions["weights_placements"] == [2, 0, 1, 2]
    assert module._descriptions["momentum1_placements"] == [1, 0, 1, 1]
    assert len(module.weights_uvm) == 809 * 8
