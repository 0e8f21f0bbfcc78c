#include "oprack/vector.cuh"
#include "rows/row_tiles.cuh"

namespace oprack {
namespace {

using namespace row_tiles;

template <int kBytes>
__device__ __forceinline__ void select_tile(const Part& part, const Places& at,
                                            const int64_t (&picked)[kPerThread]) {
  const RowSelect& select = part.select;
  Bits<kBytes> values[kPerThread] = {};
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const auto* row =
        reinterpret_cast<const Bits<kBytes>*>(select.source + picked[k] * select.source_stride);
    if (in_range(picked[k], select.rows)) values[k] = row[at.column[k]];
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    auto* row = reinterpret_cast<Bits<kBytes>*>(select.target + at.row[k] * select.target_stride);
    if (at.exists[k]) __stcs(row + at.column[k], values[k]);
  }
}

template <int kMost>
__global__ void __launch_bounds__(kBlockThreads, 4)
    select_rows_kernel(const __grid_constant__ Parts<kMost> list, ErrorSink bad_index) {
  const int mine = list.of_block();
  const Part& part = list.part[mine];
  const Places at(part, blockIdx.x - list.first_tile[mine], part.select.picks);
  enter_kernel();
  int64_t picked[kPerThread];
  with_pointer(part.select.indices, [&](const auto* indices) {
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) picked[k] = indices[at.row[k]];
  });
  // clang-format off
  switch (part.unit_bytes) {
    case 16: select_tile<16>(part, at, picked); break;
    case 8: select_tile<8>(part, at, picked); break;
    case 4: select_tile<4>(part, at, picked); break;
    case 2: select_tile<2>(part, at, picked); break;
    default: select_tile<1>(part, at, picked);
  }
    // clang-format on
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    if (!in_range(picked[k], part.select.rows)) bad_index.report(part.number, at.row[k], picked[k]);
  }
}

}  // namespace

void launch_select_rows(const Gpu& gpu, const std::vector<RowSelect>& selects,
                        const ErrorSink& bad_index) {
  std::vector<Part> parts;
  for (int number = 0; const RowSelect& select : selects) {
    append(parts, {.select = select, .number = number++}, select.picks, select.widest_access());
  }
  for_each_launch(parts, [&]<int kMost>(const Parts<kMost>& list, int64_t blocks) {
    launch(gpu, select_rows_kernel<kMost>, blocks, kBlockThreads, list, bad_index);
  });
}

}  // namespace oprack
