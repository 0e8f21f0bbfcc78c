// The forward, with its bounds check built in.
#pragma once

#include "batch.h"
#include "hyperparameters.h"
#include "oprack/gpu.h"

namespace oprack {

struct Lookup {
  Tables tables;
  Batch batch;
  char* output;
  DType output_dtype;
  Snapshot snapshot;  // Taken here, since that saves a launch.
  ErrorSink bad_id, bad_offsets;
  int64_t* bad_count;  // Null if findings are not counted.

  OPRACK_HOST_DEVICE char* output_at(int64_t i) const {
    return output + i * float_bytes(output_dtype);
  }

  // Kernels make these checks only once they have seen a fault.
  OPRACK_HOST_DEVICE void audit_offsets(int64_t bag) const {
    if (!batch.bag(bag).repaired) return;
    bad_offsets.report(bag, batch.offsets[bag], batch.offsets[bag + 1]);
    count_finding();
  }
  OPRACK_HOST_DEVICE void audit_id(int64_t position, uint32_t feature) const {
    const int64_t id = batch.indices[position], rows = tables.features[feature].rows;
    if (!is_bad_id(id, rows)) return;
    bad_id.report(position, id, rows, tables.label_of(feature));
    count_finding();
  }

 private:
  OPRACK_HOST_DEVICE void count_finding() const {
    if (bad_count == nullptr) return;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(bad_count), 1);
#else
    std::atomic_ref(*bad_count).fetch_add(1, std::memory_order_relaxed);
#endif
  }
};

// How many row loads a thread keeps in flight. Unused ones cost registers, and so threads; only
// few, long bags need the depth.
inline int plan_lookup_depth(int64_t lookups, int64_t bags, int64_t threads, int sm_count) {
  if (lookups <= 2 * bags) return lookups <= bags ? 1 : 2;
  return lookups > 4 * bags && threads < 2048 * sm_count ? 8 : 4;
}

void lookup_cpu(const Lookup& lookup);
void launch_pooled_lookup(const Gpu& gpu, const Lookup& lookup);
void launch_sequence_lookup(const Gpu& gpu, const Lookup& lookup);

}  // namespace oprack
