// A stable sort of pairs by a small key: by expert to route them, or by token to turn a scatter
// into a gather. Skipped pairs form one more group, after all the others.
#pragma once

#include "oprack/gpu.h"
#include "pairs/valid_count.h"

namespace oprack {

struct Keys {
  IndexView values;
  ValidCount pairs;
  int64_t limit;    // Keys are below this, which is also the key of skipped pairs.
  bool skips_high;  // Whether a value at or past the limit is skipped without being an error.
  ErrorSink bad;

  OPRACK_HOST_DEVICE uint32_t key(int64_t pair) const {
    return pair < pairs.get() && in_range(values[pair], limit) ? values[pair] : limit;
  }
  OPRACK_HOST_DEVICE void check(int64_t pair, int64_t value) const {
    if (value < 0 || (value >= limit && !skips_high)) bad.report(pair, value, limit);
  }
};

// An Order, of those in orders.h, receives the result through
//   group(key, begin, end)      for each key up to and including the limit, and
//   place(position, pair, key)  for each pair.
template <typename Order>
void launch_sort(const Gpu& gpu, const Keys& keys, const Order& order);

// The next two are the steps before and after a general sort.
struct WriteKey {
  Keys keys;
  uint32_t* key_of;

  OPRACK_HOST_DEVICE void operator()(int64_t pair) const {
    if (pair < keys.pairs.get()) keys.check(pair, keys.values[pair]);
    key_of[pair] = keys.key(pair);
  }
};

template <typename Order>
struct WriteOrder {
  Keys keys;
  const uint32_t *starts, *sorted;
  Order order;

  int64_t steps() const { return std::max(keys.pairs.all, keys.limit + 1); }
  OPRACK_HOST_DEVICE void operator()(int64_t i) const {
    if (i <= keys.limit) order.group(i, starts[i], i < keys.limit ? starts[i + 1] : keys.pairs.all);
    if (i < keys.pairs.all) order.place(i, sorted[i], keys.key(sorted[i]));
  }
};

}  // namespace oprack
