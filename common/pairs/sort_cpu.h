#pragma once

#include "oprack/parallel_cpu.h"
#include "pairs/sort.h"
#include "sparse/inverse_index_cpu.h"

namespace oprack {

template <typename Order>
void sort_cpu(const Keys& keys, const Order& order) {
  const int64_t pairs = keys.pairs.all;
  std::vector<uint32_t> key_of(pairs);
  const WriteKey write_key{keys, key_of.data()};
  for (int64_t pair = 0; pair < pairs; ++pair) write_key(pair);
  const HostInverseIndex groups(key_of.data(), pairs, keys.limit);
  const WriteOrder<Order> write{keys, groups.starts, groups.picks, order};
  parallel_each(write.steps(), 4, write);
}

}  // namespace oprack
