// Sorts pairs on a call's device.
#pragma once

#include "oprack/ops/call.h"
#include "pairs/orders.h"
#include "pairs/sort_cpu.h"

namespace oprack {

template <typename Order>
void sort_by_key(Call& call, const Keys& keys, const Order& order) {
  call.run([&] { sort_cpu(keys, order); }, [&](const auto& gpu) { launch_sort(gpu, keys, order); });
}

inline bool can_sort(int64_t pairs, int64_t tokens) { return std::max(pairs, tokens) < kMaxPicks; }

inline TokenOrder sort_by_token(Call& call, const Keys& tokens, const RankPadding& padding = {}) {
  const int64_t pairs = tokens.pairs.all;
  call.check(can_sort(pairs, tokens.limit), "there must be fewer than 2^32 - 1 rows, but ", pairs,
             " are added to ", tokens.limit);
  int64_t* rows = call.scratch<int64_t>(pairs + tokens.limit / 2 + 1);
  const TokenOrder order{reinterpret_cast<uint32_t*>(rows + pairs), rows, padding};
  sort_by_key(call, tokens, order);
  return order;
}

// Routing results are int32, as grouped matrix products take them.
inline void check_routable(const Call& call, int64_t pairs, int64_t experts) {
  call.check(std::max(pairs, experts) < INT32_MAX, "routing takes fewer than 2^31 - 1 pairs and ",
             "experts, but there are ", pairs, " and ", experts);
}

}  // namespace oprack
