// Loops on torch's CPU thread pool.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <vector>

#include "oprack/basics.h"

namespace oprack {

inline constexpr int64_t kElementsWorthAThread = 32768;

// Calls `body(begin, end)` on ranges that cover [0, count). `cost` is about the elements that one
// item touches. An exception would lose its message in the ABI, so it is carried across here.
template <typename Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  const int64_t grain = ceil_div(kElementsWorthAThread, std::max<int64_t>(cost, 1));
  if (count <= grain) return count > 0 ? body(0, count) : void();
  std::exception_ptr failure;
  std::once_flag once;
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    try {
      body(begin, end);
    } catch (...) {
      std::call_once(once, [&] { failure = std::current_exception(); });
    }
  });
  if (failure) std::rethrow_exception(failure);
}

template <typename Body>
void parallel_each(int64_t count, int64_t cost, const Body& body) {
  parallel_ranges(count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

// For items of uneven cost: each thread takes the next one when it is free.
template <typename Body>
void parallel_tasks(int64_t count, int64_t cost, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel_ranges(count, cost, [&](int64_t, int64_t) {
    for (int64_t i = next++; i < count; i = next++) body(i);
  });
}

// Calls `body(range, scratch)` on ranges of up to `size` items that cover [0, count), as threads
// become free. `scratch` is the thread's own `width` values: zeros at first, and on cache lines of
// their own. All are allocated ahead, so that lack of memory cannot stop an update halfway.
template <typename T, typename Body>
void parallel_with_scratch(int64_t count, int64_t size, int64_t cost, int64_t width,
                           const Body& body) {
  struct alignas(128) Lines {
    T values[128 / sizeof(T)];
  };
  if (count == 0) return;
  const int64_t most = std::min<int64_t>(ceil_div(count, size), torch::stable::get_num_threads());
  const int64_t threads = clamp(count * cost / kElementsWorthAThread, 1, most);
  const int64_t each = ceil_div(width * sizeof(T), sizeof(Lines));
  std::vector<Lines> memory(threads * each);
  std::atomic<int64_t> next = 0;
  parallel_each(threads, kElementsWorthAThread, [&](int64_t thread) {
    T* scratch = reinterpret_cast<T*>(memory.data() + thread * each);
    for (int64_t at = next.fetch_add(size); at < count; at = next.fetch_add(size)) {
      body(Range{at, std::min(at + size, count)}, scratch);
    }
  });
}

}  // namespace oprack
