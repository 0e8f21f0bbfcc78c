// Loops on torch's CPU thread pool.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>
#include <mutex>

#include "oprack/basics.h"

namespace oprack {

// Calls `body(begin, end)` on ranges that cover [0, count). `cost` is about the elements that one
// item touches. An exception would lose its message in the ABI, so it is carried across here.
template <typename Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kElementsWorthAThread = 32768;
  std::exception_ptr failure;
  std::once_flag once;
  torch::stable::parallel_for(0, count, ceil_div(kElementsWorthAThread, std::max<int64_t>(cost, 1)),
                              [&](int64_t begin, int64_t end) {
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

}  // namespace oprack
