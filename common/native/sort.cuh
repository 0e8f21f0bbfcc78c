// The stable sort that turns scatters into gathers, which need no atomics.
#pragma once

#include <cub/device/device_radix_sort.cuh>

#include "oprack/launch.cuh"

namespace oprack {

template <typename Key, typename Value>
struct Pairs {
  Key* keys;
  Value* values;
};

// Sorts by unsigned keys of at most `max_key`, visiting only the bits that those need. `pairs`
// and `spare`, which is allocated if not given, are overwritten; the result is in either.
template <typename Key, typename Value>
Pairs<Key, Value> sort_pairs(const Gpu& gpu, Pairs<Key, Value> pairs, int64_t count,
                             uint64_t max_key, Pairs<Key, Value> spare = {}) {
  if (count == 0 || max_key == 0) return pairs;
  if (spare.keys == nullptr) spare = {gpu.allocate<Key>(count), gpu.allocate<Value>(count)};
  cub::DoubleBuffer<Key> keys(pairs.keys, spare.keys);
  cub::DoubleBuffer<Value> values(pairs.values, spare.values);
  const auto sort = [&](auto items) {
    run_cub(gpu, [&](void* scratch, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, items, 0,
                                             static_cast<int>(std::bit_width(max_key)),
                                             stream_of(gpu));
    });
  };
  // CUB's tuning for 32-bit counts is the quicker one.
  count <= INT32_MAX ? sort(static_cast<int32_t>(count)) : sort(count);
  return {keys.Current(), values.Current()};
}

}  // namespace oprack
