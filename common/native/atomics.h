// Relaxed atomics on global memory, for code that runs on both devices.
#pragma once

#include <atomic>
#include <type_traits>

#include "oprack/basics.h"

namespace oprack {

// Reads what other threads may be changing. The value can be out of date.
template <typename T>
OPRACK_HOST_DEVICE T peek(T& value) {
#ifdef __CUDA_ARCH__
  return value;
#else
  return std::atomic_ref(value).load(std::memory_order_relaxed);
#endif
}

// For threads that all write the same.
template <typename T>
OPRACK_HOST_DEVICE void store_relaxed(T& value, std::type_identity_t<T> desired) {
#ifdef __CUDA_ARCH__
  value = desired;
#else
  std::atomic_ref(value).store(desired, std::memory_order_relaxed);
#endif
}

// Returns whether `value` held `expected`, and so was changed.
template <typename T>
OPRACK_HOST_DEVICE bool compare_exchange(T& value, std::type_identity_t<T> expected,
                                         std::type_identity_t<T> desired) {
#ifdef __CUDA_ARCH__
  return atomicCAS(&value, expected, desired) == expected;
#else
  return std::atomic_ref(value).compare_exchange_strong(expected, desired,
                                                        std::memory_order_relaxed);
#endif
}

OPRACK_HOST_DEVICE int64_t fetch_add(int64_t& value, int64_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(&value), amount);
#else
  return std::atomic_ref(value).fetch_add(amount, std::memory_order_relaxed);
#endif
}

}  // namespace oprack
