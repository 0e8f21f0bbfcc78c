#pragma once

#include "oprack/basics.h"

namespace oprack {

// A block places the pairs of one chunk that have one range of keys. With several chunks, a first
// launch counts the keys in each.
struct SortPlan {
  int chunks;  // 0: there are too many pairs or keys for this, so use a radix sort.
  int key_ranges, keys_per_range;
};

inline constexpr int kMaxKeysPerRange = 256;
inline constexpr int kMaxChunks = 32;

inline SortPlan plan_sort(int64_t pairs, int64_t keys, int sm_count) {
  const int64_t least_ranges = ceil_div(keys + 1, kMaxKeysPerRange);
  int64_t chunks =
      std::min(ceil_div(pairs, 1024), std::min<int64_t>(sm_count / least_ranges, kMaxChunks));
  if (pairs <= 8192 || chunks < 3) chunks = 1;  // A first launch would not pay.
  if (least_ranges > sm_count || pairs > chunks << 17) return {};
  // More ranges place fewer pairs each, but together read more.
  const int64_t wanted =
      chunks > 1 ? least_ranges : clamp(ceil_div(pairs, 256), 1, std::min(sm_count, 64));
  const int64_t each = clamp(ceil_div(keys + 1, wanted), 1, kMaxKeysPerRange);
  return {static_cast<int>(chunks), static_cast<int>(ceil_div(keys + 1, each)),
          static_cast<int>(each)};
}

inline constexpr int kFewPairs = 128, kFewPairsThreads = 1024;

// Whether one block picks the experts and sorts the pairs, with a thread for each pair and each
// expert. That spares decoding a launch and an allocation. A warp takes at most two tokens.
inline bool plan_one_launch(int64_t tokens, int64_t pairs, int64_t experts) {
  return tokens <= 64 && pairs <= kFewPairs && experts <= 512;
}

}  // namespace oprack
