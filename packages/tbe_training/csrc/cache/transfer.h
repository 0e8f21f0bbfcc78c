// Moves rows between their lines and host memory.
#pragma once

#include "cache/cache.h"
#include "cache/transfer_plan.h"
#include "oprack/dispatch.h"

namespace oprack {

enum Direction { kWriteBack, kRead };

// A transfer without a row is skipped.
struct Transfer {
  RowKey row;
  int64_t line;
};

// A group of lanes takes `kTransferDepth` transfers at a time. `Transfers` has `cache`,
// `transfer_count(direction)` and `transfer(direction, i)`.
template <typename Transfers, Direction kDirection, typename Piece>
struct TransferRows {
  Transfers p;
  TransferPlan plan;

  OPRACK_HOST_DEVICE void operator()(int64_t thread) const {
    const int lane = thread % plan.lanes;
    const int64_t count = p.transfer_count(kDirection), groups = plan.threads / plan.lanes;
    int64_t bytes = 0;
    for (int64_t first = thread / plan.lanes; first < count; first += kTransferDepth * groups) {
      Transfer transfers[kTransferDepth];
      bool any = false;
      for (int i = 0; i < kTransferDepth; ++i) {
        const int64_t at = first + i * groups;
        transfers[i] = at < count ? p.transfer(kDirection, at) : Transfer{};
        any |= transfers[i].row.exists();
      }
      if (!any) continue;
      for (const CachedFamily& family : p.cache.families) {
        const int most = plan.max_width * family.value_bytes / sizeof(Piece);
        for (int piece = lane; piece < most; piece += plan.lanes) move(transfers, family, piece);
      }
      for (const Transfer& each : transfers) {
        if (lane == 0 && each.row.exists()) bytes += p.cache.bytes_of(each.row);
      }
    }
    CacheCounters& counters = *p.cache.counters;
    if (bytes) fetch_add(kDirection == kRead ? counters.bytes_read : counters.bytes_written, bytes);
  }

 private:
  OPRACK_HOST_DEVICE void move(const Transfer (&transfers)[kTransferDepth],
                               const CachedFamily& family, int piece) const {
    Piece values[kTransferDepth], *targets[kTransferDepth] = {};
    for (int i = 0; i < kTransferDepth; ++i) {
      const auto [row, line] = transfers[i];
      if (!row.exists()) continue;
      const CachedTable& table = p.cache.table_of(row);
      if (piece * int64_t{sizeof(Piece)} >= table.width * family.value_bytes) continue;
      const auto at = [&](char* all, int64_t first) {
        return reinterpret_cast<Piece*>(all + first * family.value_bytes) + piece;
      };
      Piece* cached = at(family.cached, table.origin + line * table.width);
      Piece* stored = at(family.stored, p.cache.stored_at(row));
      values[i] = kDirection == kRead ? *stored : *cached;
      targets[i] = kDirection == kRead ? cached : stored;
    }
    for (int i = 0; i < kTransferDepth; ++i) {
      if (targets[i]) *targets[i] = values[i];
    }
  }
};

template <int kBytes>
struct alignas(kBytes) AlignedBytes {
  std::conditional_t<kBytes == 2, uint16_t, uint32_t> words[ceil_div(kBytes, 4)];
};

// `each(count, job)` calls `job(i)` for each i in [0, count), in any order.
template <Direction kDirection, typename Transfers, typename Each>
void transfer_rows(const Transfers& p, const TransferPlan& plan, const Each& each) {
  dispatch_int<2, 4, 8, 16>(plan.piece_bytes, [&]<int kBytes>() {
    each(plan.threads, TransferRows<Transfers, kDirection, AlignedBytes<kBytes>>{p, plan});
  });
}

}  // namespace oprack
