// No table on the CPU has a cache. These run the GPU's jobs there, so that tests need no GPU.
#pragma once

#include "cache/fill.h"
#include "cache/flush.h"
#include "oprack/parallel_cpu.h"

namespace oprack {

// However few the items, threads share them.
inline constexpr auto kEachOnCpu = [](int64_t count, const auto& job) {
  parallel_each(count, kElementsWorthAThread, job);
};

inline void fill_cpu(const Fill& p, const TransferPlan& plan) { fill_cache(p, plan, kEachOnCpu); }
inline void flush_cpu(const Flush& p, const TransferPlan& plan) {
  flush_cache(p, plan, kEachOnCpu);
}

}  // namespace oprack
