// Groups pairs on a call's device.
#pragma once

#include "grouping.h"
#include "oprack/call.h"
#include "oprack/parallel.h"
#include "orders.h"
#include "sparse/pickers.h"

namespace oprack {

template <typename Order>
void group_pairs(Call& call, const Keys& keys, const Order& order) {
  const int64_t pairs = keys.pairs.all;
  call.run(
      [&] {
        std::vector<uint32_t> key_of(pairs);
        const WriteKey write_key{keys, key_of.data()};
        for (int64_t pair = 0; pair < pairs; ++pair) write_key(pair);
        const HostPickers groups(key_of.data(), pairs, keys.limit);
        const WriteOrder<Order> write{keys, groups.starts, groups.picks, order};
        parallel_each(write.steps(), 4, write);
      },
      [&](const auto& gpu) { launch_grouping(gpu, keys, order); });
}

inline bool can_group(int64_t pairs, int64_t tokens) { return std::max(pairs, tokens) < kMaxPicks; }

inline TokenOrder group_by_token(Call& call, const Keys& tokens, const RankPadding& padding = {}) {
  const int64_t pairs = tokens.pairs.all;
  call.check(can_group(pairs, tokens.limit), "there must be fewer than 2^32 - 1 rows, but ", pairs,
             " are added to ", tokens.limit);
  int64_t* rows = call.scratch<int64_t>(pairs + tokens.limit / 2 + 1);
  const TokenOrder order{reinterpret_cast<uint32_t*>(rows + pairs), rows, padding};
  group_pairs(call, tokens, order);
  return order;
}

// Routing results are int32, as grouped matrix products take them.
inline void check_routable(const Call& call, int64_t pairs, int64_t experts) {
  call.check(std::max(pairs, experts) < INT32_MAX, "routing takes fewer than 2^31 - 1 pairs and ",
             "experts, but there are ", pairs, " and ", experts);
}

}  // namespace oprack
