#include "copy/arithmetic.h"
#include "copy/layouts.h"
#include "sparse/segment_copy.cuh"

namespace oprack {
namespace {

template <typename T, int kWidth>
struct CombineUnits : segment_copy_detail::CopyUnits<sizeof(T) * kWidth> {
  using Unit = typename Vector<T, kWidth>::Raw;
  const Unit* operand;
  bool multiplies;

  template <int kCount>
  __device__ __forceinline__ void combine(const Unit (&operands)[kCount],
                                          Unit (&fetched)[kCount]) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      Vector<T, kWidth> first{operands[k]}, second{fetched[k]};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) second[i] = combined(first[i], second[i], multiplies);
      fetched[k] = second.raw;
    }
  }
};

}  // namespace

template <typename Layout>
void launch_segment_arithmetic(const Gpu& gpu, const SegmentArithmetic& job, const Layout& layout) {
  const SegmentCopy& copy = job.copy;
  const bool aligned =
      aligned_to(kVectorBytes, copy.source, copy.output, job.operand, copy.row_bytes);
  dispatch_float_or_double(job.dtype, [&]<typename T>() {
    dispatch_vector<T>(aligned, [&]<int kWidth>() {
      using Unit = typename CombineUnits<T, kWidth>::Unit;
      const CombineUnits<T, kWidth> fetch{{static_cast<const Unit*>(copy.source)},
                                          static_cast<const Unit*>(job.operand),
                                          job.multiplies};
      const int64_t per_row = copy.row_bytes / sizeof(Unit);
      segment_copy_detail::launch_units(
          gpu, layout, fetch, copy.output,
          {copy.rows * per_row, copy.source_rows * per_row, Divisor(per_row)});
    });
  });
}

template void launch_segment_arithmetic(const Gpu&, const SegmentArithmetic&, const Padding&);
template void launch_segment_arithmetic(const Gpu&, const SegmentArithmetic&, const Unpadding&);

}  // namespace oprack
