// Moves rows between their lines and host memory.
#pragma once

#include "cache/cache.h"
#include "cache/transfer_plan.h"
#include "oprack/dispatch.h"

namespace oprack {

// What one line writes back, and what it reads. Either row can be missing.
struct Transfer {
  int64_t line;
  RowKey leaving, arriving;
};

// A group of lanes per transfer. Each thread reads a piece of the new row before it writes that of
// the old one, which keeps both directions of the link busy.
template <typename Transfers, typename Piece>
struct TransferRows {
  Transfers p;
  int lanes;
  int64_t groups;

  OPRACK_HOST_DEVICE void operator()(int64_t thread) const {
    const Cache& cache = p.cache;
    for (int64_t i = thread / lanes, count = p.transfer_count(); i < count; i += groups) {
      const auto [line, leaving, arriving] = p.transfer(i);
      if (!leaving.exists() && !arriving.exists()) continue;
      const CachedTable& table = cache.table_of(arriving.exists() ? arriving : leaving);
      for (const CachedFamily& family : cache.families) {
        const int64_t pieces = table.width * family.value_bytes / sizeof(Piece);
        if (pieces == 0) continue;
        const auto at = [&](char* values, int64_t first) {
          return reinterpret_cast<Piece*>(values + first * family.value_bytes);
        };
        const auto stored = [&](RowKey row) {
          return row.exists() ? at(family.stored, cache.stored_at(row)) : nullptr;
        };
        Piece* cached = at(family.cached, table.origin + line * table.width);
        Piece *old_row = stored(leaving), *new_row = stored(arriving);
        for (int64_t piece = thread % lanes; piece < pieces; piece += lanes) {
          const Piece fresh = new_row ? new_row[piece] : Piece{};
          if (old_row) old_row[piece] = cached[piece];
          if (new_row) cached[piece] = fresh;
        }
      }
    }
  }
};

template <int kBytes>
struct alignas(kBytes) AlignedBytes {
  std::conditional_t<kBytes == 2, uint16_t, uint32_t> words[ceil_div(kBytes, 4)];
};

// `each(count, job)` calls `job(i)` for each i in [0, count), in any order.
template <typename Transfers, typename Each>
void transfer_rows(const Transfers& p, const TransferPlan& plan, const Each& each) {
  dispatch_int<2, 4, 8, 16>(plan.piece_bytes, [&]<int kBytes>() {
    each(plan.threads,
         TransferRows<Transfers, AlignedBytes<kBytes>>{p, plan.lanes, plan.threads / plan.lanes});
  });
}

}  // namespace oprack
