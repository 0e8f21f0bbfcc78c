// The sort of a decoding step, in one block: a pair's place is the number of pairs before it.
#pragma once

#include "oprack/vector.cuh"
#include "pairs/sort_plan.h"

namespace oprack {

// `keys` is in shared memory, and has kFewPairs of them, filled up with INT32_MAX. The block has a
// thread for each of those, and then one for each key up to and including `limit`.
template <typename Order>
__device__ __forceinline__ void sort_few_pairs(const int32_t* keys, int pairs, int limit,
                                               const Order& order) {
  const int pair = threadIdx.x;
  const bool places = pair < kFewPairs;
  const int key = places ? keys[pair] : pair - kFewPairs;
  if (key > limit) return;
  int lower = 0, alike = 0;
  for (int first = 0; first < pairs; first += 4) {
    const auto others = Vector<int32_t, 4>::load(keys + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      lower += others[i] < key;
      alike += others[i] == key && first + i < pair;
    }
  }
  places ? order.place(lower + alike, pair, key) : order.group(key, lower, lower + alike);
}

}  // namespace oprack
