// How GPU kernels read the rows of each accessor.
#pragma once

#include "lookup/floats.cuh"
#include "tables/row_accessor.h"

namespace oprack {

template <int kWidth>
__device__ __forceinline__ void load_row(const DirectRows& rows, Floats<kWidth>& to,
                                         const char* row, int column) {
  to.load(row, column, rows.dtype);
}
template <int kWidth>
__device__ __forceinline__ void unpack_row(const DirectRows& rows, Floats<kWidth>& loaded,
                                           const char* /*row*/) {
  loaded.unpack(rows.dtype);
}

// The `Reader` of lookup/pooled.cuh.
template <typename T, int kVectorWidth>
class DirectReader {
 public:
  static constexpr int kWidth = kVectorWidth, kMostBlocks = 16;
  using Address = const T*;
  using Values = Vector<T, kWidth>;
  static constexpr bool kHasBias = false, kTakesTwoSlots = sizeof(Values) == kVectorBytes;

  __device__ __forceinline__ static bool serves(const DirectRows&, const Feature&) { return true; }

  __device__ __forceinline__ DirectReader(const DirectRows& rows, const Feature& feature,
                                          int first_column)
      : start_(reinterpret_cast<Address>(rows.table(feature).start) + first_column),
        width_(feature.width) {}

  __device__ __forceinline__ Address find(int64_t id, int64_t /*position*/,
                                          float& /*factor*/) const {
    return start_ + id * width_;
  }
  __device__ __forceinline__ static Values load(Address row, unsigned column) {
    return Values::load(global(row) + column);
  }

 private:
  Address start_;
  int width_;
};

// Calls `body.operator()<Reader>()` with the widest reader whose vectors divide `width_divisor`.
template <typename Body>
void dispatch_reader(const DirectRows& rows, int64_t width_divisor, const Body& body) {
  dispatch_float(rows.dtype, [&]<typename T>() {
    constexpr int kFull = kVectorBytes / sizeof(T);
    if (width_divisor % kFull == 0) return body.template operator()<DirectReader<T, kFull>>();
    if (width_divisor % 4 == 0) return body.template operator()<DirectReader<T, 4>>();
    body.template operator()<DirectReader<T, 1>>();
  });
}

}  // namespace oprack
