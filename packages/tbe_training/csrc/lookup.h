// The pooled forward, with its bounds check built in.
#pragma once

#include "batch.h"
#include "oprack/gpu.h"
#include "optimizers.h"

namespace oprack {

struct Lookup {
  Tables tables;
  Batch batch;
  const float* weights;
  void* output;  // [batch.size, tables.total_width]
  DType output_dtype;
  // The update must use the values of forward time; copying them here saves a launch.
  const Hyperparameters* hyperparameters;
  Hyperparameters* snapshot;
  ErrorSink bad_id, bad_offsets;
  int64_t* bad_count;  // Null if findings are not counted.

  OPRACK_HOST_DEVICE void count_finding() const {
    if (bad_count == nullptr) return;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(bad_count), 1);
#else
    std::atomic_ref(*bad_count).fetch_add(1, std::memory_order_relaxed);
#endif
  }

  // Reports all that is wrong with a bag. Kernels call it only once they have seen a fault.
  OPRACK_HOST_DEVICE void audit(int64_t number, const Bag& bag, int64_t rows) const {
    if (bag.repaired) {
      bad_offsets.report(number, batch.offsets[number], batch.offsets[number + 1]);
      count_finding();
    }
    for (int64_t i = bag.begin; i < bag.end; ++i) {
      if (in_range(batch.indices[i], rows)) continue;
      bad_id.report(i, batch.indices[i], rows);
      count_finding();
    }
  }
};

// How many row loads a thread keeps in flight. Unused ones cost registers, and so threads: on an
// H100, 2 is as quick as 4 or 8 once the batch fills the GPU. Few, long bags need the depth.
inline int plan_lookup_depth(int64_t lookups, int64_t bags, int64_t threads, int sm_count) {
  return lookups > 4 * bags && threads < 2048 * sm_count ? 8 : 2;
}

void lookup_cpu(const Lookup& lookup);
void launch_lookup(const Gpu& gpu, const Lookup& lookup);

}  // namespace oprack
