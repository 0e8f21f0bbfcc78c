// Brings a batch's rows into the cache. A row that finds no line is used where it is stored.
#pragma once

#include "cache/transfer.h"
#include "lookup/batch.h"
#include "oprack/gpu.h"

namespace oprack {

// A row without a line. Once it has one, `row` is the dirty row that leaves that line, if any.
struct Miss {
  RowKey row;
  int64_t line;
};

struct Fill {
  Cache cache;
  Tables tables;
  Batch batch;
  bool prefetches;
  Miss* misses;  // With room for `most_misses()`.
  int64_t* miss_count;

  int64_t most_misses() const { return std::min(batch.lookups, cache.entries); }
  OPRACK_HOST_DEVICE uint32_t now() const { return cache.counters->fills; }

  OPRACK_HOST_DEVICE int64_t transfer_count() const { return *miss_count; }
  OPRACK_HOST_DEVICE Transfer transfer(int64_t i) const {
    const auto [leaving, line] = misses[i];
    return line < 0 ? Transfer{} : Transfer{line, leaving, cache.rows[line]};
  }
};

struct StartFill : Fill {
  OPRACK_HOST_DEVICE void operator()(int64_t) const {
    ++cache.counters->fills;
    *miss_count = 0;
  }
};

// For each id: marks its line as used, or lists its row once.
struct FindMisses : Fill {
  struct FeatureStarts {
    const Batch& batch;

    OPRACK_HOST_DEVICE int64_t operator[](int64_t feature) const {
      return batch.offsets[batch.first_bag(feature * batch.ranks)];
    }
  };

  OPRACK_HOST_DEVICE void operator()(int64_t position) const {
    if (!batch.owned().holds(position)) return;
    // Offsets that decrease may name another feature than the lookup's, which only wastes a line.
    const int64_t number = last_at_most(FeatureStarts{batch}, tables.feature_count, position);
    const Feature& feature = tables.features[number < 0 ? 0 : number];
    const int64_t id = batch.indices[position];
    if (!in_range(id, feature.rows) || !cache.tables[feature.first_weight].is_cached()) return;
    const RowKey row = RowKey::of(feature.first_weight, id);
    int32_t& entry = cache.entry_of(row);
    if (const int32_t line = peek(entry); line >= 0) {
      if (!mark_used(cache.last_used[line], now())) return;
    } else {
      if (line == kWanted || !compare_exchange(entry, kAbsent, kWanted)) return;
      misses[fetch_add(*miss_count, 1)] = {row, -1};
    }
    if (!prefetches) fetch_add(cache.counters->requested, 1);
  }
};

// For each miss: takes a line from a row that this batch does not use.
struct AdmitRows : Fill {
  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    if (i >= *miss_count) return;
    const RowKey row = misses[i].row;
    const int64_t first = cache.table_of(row).first_line_for(row.id());
    const int way = claim_way(cache.last_used + first, now());
    cache.entry_of(row) = way < 0 ? kAbsent : first + way;
    if (way >= 0 || !prefetches) fetch_add(cache.counters->missed, 1);
    if (way < 0) return;
    const int64_t line = first + way;
    const RowKey evicted = cache.rows[line];
    const bool dirty = cache.dirty[line];
    if (evicted.exists()) cache.entry_of(evicted) = kAbsent;
    cache.rows[line] = row;
    cache.dirty[line] = false;
    misses[i] = {dirty ? evicted : RowKey{}, line};
    fetch_add(cache.counters->bytes_read, cache.bytes_of(row));
    if (dirty) fetch_add(cache.counters->bytes_written, cache.bytes_of(row));
  }
};

template <typename Each>
void fill_cache(const Fill& p, const TransferPlan& plan, const Each& each) {
  each(1, StartFill{p});
  each(p.batch.lookups, FindMisses{p});
  each(p.most_misses(), AdmitRows{p});
  transfer_rows(p, plan, each);
}

void launch_fill(const Gpu& gpu, const Fill& fill, const TransferPlan& plan);

}  // namespace oprack
