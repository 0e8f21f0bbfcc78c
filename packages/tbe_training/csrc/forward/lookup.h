// The forward, with its bounds check built in.
#pragma once

#include "oprack/gpu.h"
#include "optimizers/hyperparameters.h"
#include "tables/batch.h"
#include "tables/row_accessor.h"

namespace oprack {

struct Lookup {
  Tables tables;
  Batch batch;
  char* output;
  DType output_dtype;
  Snapshot snapshot;  // Taken here, since that saves a launch.
  ErrorSink bad_id, bad_offsets, bad_padding;
  int64_t* bad_count;  // Null if bad ids and offsets are not counted.

  OPRACK_HOST_DEVICE char* output_at(int64_t i) const {
    return output + i * float_bytes(output_dtype);
  }

  // Kernels make these checks only once they have seen a fault.
  OPRACK_HOST_DEVICE void audit_offsets(int64_t bag) const {
    if (!batch.bag(bag).repaired) return;
    bad_offsets.report(bag, batch.offsets[bag], batch.offsets[bag + 1]);
    count_bad_input();
  }
  OPRACK_HOST_DEVICE void audit_id(int64_t position, uint32_t feature) const {
    const int64_t id = batch.indices[position], rows = tables.features[feature].rows;
    if (!is_bad_id(id, rows)) return;
    bad_id.report(position, id, rows, tables.label_of(feature));
    count_bad_input();
  }

  // For a position that no bag owns.
  OPRACK_HOST_DEVICE void audit_padding(int64_t position, int64_t id) const {
    if (!bad_count || id == kPaddingId || position < batch.owned().end) return;
    bad_padding.report(position, id);
    count_bad_input();
  }
  // Workers 0 to `workers` - 1 share all the padding.
  OPRACK_HOST_DEVICE void audit_all_padding(int64_t worker, int64_t workers) const {
    const int64_t first = batch.owned().end + worker;
    const bool clean = with_pointer(batch.indices, [&](const auto* ids) {
      int64_t bits = kPaddingId;
      for (int64_t i = first; i < batch.lookups; i += workers) bits &= ids[i];
      return bits == kPaddingId;
    });
    for (int64_t i = first; !clean && i < batch.lookups; i += workers) {
      audit_padding(i, batch.indices[i]);
    }
  }

 private:
  OPRACK_HOST_DEVICE void count_bad_input() const {
    if (bad_count == nullptr) return;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(bad_count), 1);
#else
    std::atomic_ref(*bad_count).fetch_add(1, std::memory_order_relaxed);
#endif
  }
};

void lookup_cpu(const Lookup& lookup, const RowAccessor& rows);
void launch_pooled_lookup(const Gpu& gpu, const Lookup& lookup, const RowAccessor& rows);
// For the bags of more than `longest` ids. It must directly follow the kernel that skips them.
void launch_long_bags(const Gpu& gpu, const Lookup& lookup, const RowAccessor& rows,
                      int64_t longest);
void launch_sequence_lookup(const Gpu& gpu, const Lookup& lookup, const RowAccessor& rows);

}  // namespace oprack
