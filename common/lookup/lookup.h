// The forward, with its bounds check built in. Its kernels take a row accessor, the policy that
// says where a row lies and how its bytes stand for floats. An accessor has
//   table(feature).find(id, position): a `Row`, which is a pointer or converts to one;
//   row_bytes(feature);
// and for each kernel the functions or the reader that the kernel's file names.
#pragma once

#include "lookup/batch.h"
#include "oprack/atomics.h"
#include "oprack/gpu.h"

namespace oprack {

// In training, a backward uses the hyperparameters that its forward found.
struct Snapshot {
  const float* from;
  float* to;
  int count;  // At most kWarp.

  OPRACK_HOST_DEVICE void take(int i) const {
    if (i < count) to[i] = from[i];
  }
};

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

  OPRACK_HOST_DEVICE void count_bad_input() const {
    if (bad_count) fetch_add(*bad_count, 1);
  }
};

}  // namespace oprack
