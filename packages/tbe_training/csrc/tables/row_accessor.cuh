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

// What the `Reader`s of lookup/pooled.cuh share.
template <typename T, int kVectorWidth>
struct FloatReader {
  static constexpr int kWidth = kVectorWidth;
  using Address = const T*;
  using Values = Vector<T, kWidth>;
  static constexpr bool kHasBias = false, kTakesTwoSlots = sizeof(Values) == kVectorBytes;

  __device__ __forceinline__ static bool serves(const DirectRows&, const Feature&) { return true; }
  __device__ __forceinline__ static Values load(Address row, unsigned column) {
    return Values::load(global(row) + column);
  }
};

template <typename T, int kVectorWidth>
class DirectReader : public FloatReader<T, kVectorWidth> {
 public:
  static constexpr int kMostBlocks = 16;

  __device__ __forceinline__ DirectReader(const DirectRows& rows, const Feature& feature,
                                          int first_column)
      : start_(reinterpret_cast<const T*>(rows.table(feature).start) + first_column),
        width_(feature.width) {}

  __device__ __forceinline__ const T* find(int64_t id, int64_t /*position*/,
                                           float& /*factor*/) const {
    return start_ + id * width_;
  }

 private:
  const T* start_;
  int width_;
};

template <typename T, int kVectorWidth>
class CachedReader : public FloatReader<T, kVectorWidth> {
 public:
  static constexpr int kMostBlocks = 8;

  __device__ __forceinline__ CachedReader(const CachedRows& rows, const Feature& feature,
                                          int first_column)
      : table_(rows.table(feature)), first_column_(first_column) {}

  __device__ __forceinline__ const T* find(int64_t id, int64_t position, float& /*factor*/) const {
    return reinterpret_cast<const T*>(table_.find(id, position)) + first_column_;
  }

 private:
  CachedRows::Table table_;
  int first_column_;
};

template <typename Rows, typename T, int kWidth>
using ReaderOf = std::conditional_t<std::is_same_v<Rows, CachedRows>, CachedReader<T, kWidth>,
                                    DirectReader<T, kWidth>>;

// Calls `body.operator()<Reader>()` with the widest reader whose vectors divide `width_divisor`.
template <typename Rows, typename Body>
void dispatch_reader(const Rows& rows, int64_t width_divisor, const Body& body) {
  dispatch_float(rows.dtype, [&]<typename T>() {
    constexpr int kFull = kVectorBytes / sizeof(T);
    if (width_divisor % kFull == 0) return body.template operator()<ReaderOf<Rows, T, kFull>>();
    if (width_divisor % 4 == 0) return body.template operator()<ReaderOf<Rows, T, 4>>();
    body.template operator()<ReaderOf<Rows, T, 1>>();
  });
}

}  // namespace oprack
