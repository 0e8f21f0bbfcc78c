// Which line a row gets: the least recently used one of its set. Many threads choose at once.
#pragma once

#include "oprack/atomics.h"

namespace oprack {

inline constexpr int kWays = 32;  // The lines of a set.

// Each run of `sets` rows covers all sets, so none has more rows than its share. Runs start at
// unrelated sets, so ids with a common stride do not meet in one.
OPRACK_HOST_DEVICE int64_t set_of(uint64_t row, uint64_t sets) {
  uint64_t start = row / sets * 0x9e3779b97f4a7c15;
  start = (start ^ start >> 32) * 0xbf58476d1ce4e5b9 >> 32;
  return (row + start) % sets;
}

// Marks a line as used. Returns whether this thread was the first to do so `now`.
OPRACK_HOST_DEVICE bool mark_used(uint32_t& last_used, uint32_t now) {
  const uint32_t then = peek(last_used);
  return then != now && compare_exchange(last_used, then, now);
}

// Takes the oldest of a set's lines for this thread alone. Returns -1 if all are used `now`.
OPRACK_HOST_DEVICE int claim_way(uint32_t* last_used, uint32_t now) {
  for (uint32_t lost = 0;;) {
    int oldest = -1;
    uint32_t greatest_age = 0;
    for (int way = 0; way < kWays; ++way) {
      const uint32_t age = now - peek(last_used[way]);
      if (age <= greatest_age || lost >> way & 1) continue;
      oldest = way;
      greatest_age = age;
    }
    if (oldest < 0 || compare_exchange(last_used[oldest], now - greatest_age, now)) return oldest;
    lost |= 1u << oldest;
  }
}

}  // namespace oprack
