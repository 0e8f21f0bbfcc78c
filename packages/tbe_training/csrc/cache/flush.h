// Writes back the dirty rows that overlap a range of the stored values, and may give up their
// lines.
#pragma once

#include "cache/transfer.h"
#include "oprack/gpu.h"

namespace oprack {

struct Flush {
  Cache cache;
  Range values;
  bool evicts;

  OPRACK_HOST_DEVICE bool covers(RowKey row) const {
    if (!row.exists()) return false;
    const int64_t first = cache.stored_at(row);
    return first < values.end && values.begin < first + cache.table_of(row).width;
  }

  OPRACK_HOST_DEVICE int64_t transfer_count(Direction) const { return cache.lines; }
  OPRACK_HOST_DEVICE Transfer transfer(Direction, int64_t line) const {
    if (!cache.dirty[line] || !covers(cache.rows[line])) return {};
    return {cache.rows[line], line};
  }
};

struct CleanLines : Flush {
  OPRACK_HOST_DEVICE void operator()(int64_t line) const {
    const RowKey row = cache.rows[line];
    if (!covers(row)) return;
    cache.dirty[line] = false;
    if (!evicts) return;
    cache.entry_of(row) = kAbsent;
    cache.rows[line] = {};
    cache.last_used[line] = 0;
  }
};

template <typename Each>
void flush_cache(const Flush& p, const TransferPlan& plan, const Each& each) {
  transfer_rows<kWriteBack>(p, plan, each);
  each(p.cache.lines, CleanLines{p});
}

void launch_flush(const Gpu& gpu, const Flush& flush, const TransferPlan& plan);

}  // namespace oprack
