// Brings a batch's rows into the cache. A row that finds no line is used where it is stored.
//
// Rows cross the link in the order of their addresses, which a counting sort into regions gives. In
// any order, an H200 moves half as many rows of 512 bytes, and a third as many of 128. The rows
// that leave have another order than those that take their lines, so they all go first.
#pragma once

#include "cache/transfer.h"
#include "lookup/batch.h"
#include "oprack/gpu.h"

namespace oprack {

inline constexpr int kRegions = 512;

// The counters of one fill. The arrays go by direction.
struct FillCounts {
  int64_t misses;
  int64_t sizes[2][kRegions];
  int64_t ends[2][kRegions];  // Of what has been listed so far.
};

struct Fill {
  Cache cache;
  Tables tables;
  Batch batch;
  bool prefetches;
  FillCounts* counts;
  // These have room for `most_misses()`. A miss is a row without a line. Once it has one, `row` is
  // the dirty row that leaves that line, if any.
  Transfer* misses;
  uint32_t *leaving_misses, *arriving_lines;

  int64_t most_misses() const { return std::min(batch.lookups, cache.entries); }
  OPRACK_HOST_DEVICE uint32_t now() const { return cache.counters->fills; }
  OPRACK_HOST_DEVICE int region_of(RowKey row) const {
    return cache.stored_at(row) / (cache.stored_values / kRegions + 1);
  }

  OPRACK_HOST_DEVICE int64_t transfer_count(Direction direction) const {
    return counts->ends[direction][kRegions - 1];
  }
  OPRACK_HOST_DEVICE Transfer transfer(Direction direction, int64_t i) const {
    if (direction == kWriteBack) return misses[leaving_misses[i]];
    return {cache.rows[arriving_lines[i]], arriving_lines[i]};
  }
};

struct StartFill : Fill {
  OPRACK_HOST_DEVICE void operator()(int64_t region) const {
    counts->sizes[kWriteBack][region] = counts->sizes[kRead][region] = 0;
    if (region > 0) return;
    ++cache.counters->fills;
    counts->misses = 0;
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
      misses[fetch_add(counts->misses, 1)] = {row, -1};
    }
    if (!prefetches) fetch_add(cache.counters->requested, 1);
  }
};

// For each miss: takes a line from a row that this batch does not use.
struct AdmitRows : Fill {
  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    if (i >= counts->misses) return;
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
    fetch_add(counts->sizes[kRead][region_of(row)], 1);
    if (dirty) fetch_add(counts->sizes[kWriteBack][region_of(evicted)], 1);
  }
};

struct StartRegions : Fill {
  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    const int direction = i / kRegions, region = i % kRegions;
    uint32_t start = 0;
    // Going down, a GPU's threads first read all the sizes at once, and then find them cached.
    for (int earlier = region; earlier-- > 0;) start += counts->sizes[direction][earlier];
    counts->ends[direction][region] = start;
  }
};

// For each miss: enters its transfers in their regions.
struct ListTransfers : Fill {
  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    if (i >= counts->misses || misses[i].line < 0) return;
    const auto [leaving, line] = misses[i];
    arriving_lines[fetch_add(counts->ends[kRead][region_of(cache.rows[line])], 1)] = line;
    if (!leaving.exists()) return;
    leaving_misses[fetch_add(counts->ends[kWriteBack][region_of(leaving)], 1)] = i;
  }
};

template <typename Each>
void fill_cache(const Fill& p, const TransferPlan& plan, const Each& each) {
  each(kRegions, StartFill{p});
  each(p.batch.lookups, FindMisses{p});
  each(p.most_misses(), AdmitRows{p});
  each(2 * kRegions, StartRegions{p});
  each(p.most_misses(), ListTransfers{p});
  transfer_rows<kWriteBack>(p, plan, each);
  transfer_rows<kRead>(p, plan, each);
}

void launch_fill(const Gpu& gpu, const Fill& fill, const TransferPlan& plan);

}  // namespace oprack
