// A row's gradient is the sum of those of its picks. So that a popular row leaves no thread with
// thousands to add, a matrix's sorted picks are cut into runs, and a run that has only one row is
// added up first.
#include <utility>

#include "rows/row_tiles.cuh"
#include "sparse/inverse_index.cuh"

namespace oprack {
namespace {

using namespace row_tiles;

constexpr uint32_t kRun = 32;

template <int kMost>
__global__ void __launch_bounds__(kBlockThreads)
    list_rows_kernel(const __grid_constant__ Parts<kMost> list, uint32_t* row_of,
                     uint32_t all_rows) {
  const int mine = list.of_block();
  const Part& part = list.part[mine];
  enter_kernel();
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int64_t i =
        int64_t{blockIdx.x - list.first_tile[mine]} * kTile + k * kBlockThreads + threadIdx.x;
    if (i >= part.units) break;
    const int64_t row = part.select.indices[i];
    row_of[part.first_pick + i] = in_range(row, part.select.rows) ? part.first_row + row : all_rows;
  }
}

template <typename T, int kWidth>
__device__ __forceinline__ Vector<T, kWidth> gradient_of(const Part& part, uint32_t pick,
                                                         int64_t column) {
  const char* row = part.select.source + (pick - part.first_pick) * part.select.source_stride;
  return Vector<T, kWidth>::load_streaming(reinterpret_cast<const T*>(row) + column * kWidth);
}

// Here the rows of `at` are runs.
template <typename T, int kWidth>
__device__ __forceinline__ void add_runs(const Part& part, const Places& at,
                                         const InverseIndex& inverse) {
  using Sums = VectorSums<T, kWidth>;
  const Range sorted{inverse.starts[part.first_row],
                     inverse.starts[part.first_row + part.select.rows]};
  const auto row_at = [&](int64_t i) {
    return part.select.indices[inverse.picks[i] - part.first_pick];
  };
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int64_t first = sorted.begin + at.row[k] * kRun;
    if (!at.exists[k] || first + kRun > sorted.end || row_at(first) != row_at(first + kRun - 1))
      continue;
    Sums sums{};
    sums.add(first, first + kRun, [&](uint32_t i) {
      return gradient_of<T, kWidth>(part, inverse.picks[i], at.column[k]);
    });
    reinterpret_cast<Sums*>(part.run_sums)[at.row[k] * part.per_row + at.column[k]] = sums;
  }
}

template <typename T, int kWidth>
__device__ __forceinline__ void add_rows(const Part& part, const Places& at,
                                         const InverseIndex& inverse) {
  using Sums = VectorSums<T, kWidth>;
  const uint32_t* starts = inverse.starts + part.first_row;
  const uint32_t origin = starts[0];
  uint32_t first[kPerThread], last[kPerThread], pick[kPerThread];
  Vector<T, kWidth> values[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    first[k] = starts[at.row[k]];
    last[k] = starts[at.row[k] + at.exists[k]];
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) pick[k] = first[k] < last[k] ? inverse.picks[first[k]] : 0;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    if (first[k] < last[k]) values[k] = gradient_of<T, kWidth>(part, pick[k], at.column[k]);
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    if (last[k] - first[k] > 1) {
      const auto picked = [&](uint32_t i) {
        return gradient_of<T, kWidth>(part, inverse.picks[i], at.column[k]);
      };
      // The whole runs after the first pick.
      const uint32_t first_run = (first[k] - origin) / kRun + 1,
                     last_run = (last[k] - origin) / kRun;
      Sums sums = Sums::of(values[k]);
      sums.add(first[k] + 1, first_run < last_run ? origin + first_run * kRun : last[k], picked);
      if (first_run < last_run) {
        const Sums* runs = reinterpret_cast<const Sums*>(part.run_sums) + at.column[k];
        sums.add(first_run, last_run, [&](uint32_t run) { return runs[run * part.per_row]; });
        sums.add(origin + last_run * kRun, last[k], picked);
      }
      values[k] = sums.rounded();
    }
    T* row = reinterpret_cast<T*>(part.select.target + at.row[k] * part.select.target_stride);
    if (at.exists[k]) values[k].store(row + at.column[k] * kWidth);
  }
}

template <typename T, bool kRuns, int kMost>
__global__ void __launch_bounds__(kBlockThreads, 3)
    add_kernel(const __grid_constant__ Parts<kMost> list, InverseIndex inverse) {
  const int mine = list.of_block();
  const Part& part = list.part[mine];
  const Places at(part, blockIdx.x - list.first_tile[mine],
                  kRuns ? part.select.picks / kRun : part.select.rows);
  enter_kernel();
  const auto add = [&]<int kWidth>() {
    if constexpr (kRuns) {
      add_runs<T, kWidth>(part, at, inverse);
    } else {
      add_rows<T, kWidth>(part, at, inverse);
    }
  };
  part.unit_bytes == kVectorBytes ? add.template operator()<kVectorBytes / sizeof(T)>()
                                  : add.template operator()<1>();
}

template <typename T>
void launch_sums(const Gpu& gpu, const std::vector<Part>& matrices, const InverseIndex& inverse) {
  const auto run_bytes = [](const Part& part) {
    const int64_t width = part.select.row_bytes / sizeof(T);
    return round_up(part.select.picks / kRun * width * sizeof(Accumulator<T>), kVectorBytes);
  };
  int64_t bytes = 0;
  for (const Part& part : matrices) bytes += run_bytes(part);
  char* next = bytes > 0 ? gpu.allocate<char>(bytes) : nullptr;
  std::vector<Part> runs, rows;
  for (Part part : matrices) {
    part.run_sums = std::exchange(next, next + run_bytes(part));
    const int unit_bytes = part.select.widest_access() == kVectorBytes ? kVectorBytes : sizeof(T);
    append(runs, part, part.select.picks / kRun, unit_bytes);
    append(rows, part, part.select.rows, unit_bytes);
  }
  for_each_launch(runs, [&]<int kMost>(const Parts<kMost>& list, int64_t blocks) {
    launch(gpu, add_kernel<T, true, kMost>, blocks, kBlockThreads, list, inverse);
  });
  for_each_launch(rows, [&]<int kMost>(const Parts<kMost>& list, int64_t blocks) {
    launch(gpu, add_kernel<T, false, kMost>, blocks, kBlockThreads, list, inverse);
  });
}

}  // namespace

void launch_add_selected_rows(const Gpu& gpu, const std::vector<RowSelect>& selects) {
  std::vector<Part> by_picks;
  uint32_t rows = 0, picks = 0;
  for (const RowSelect& select : selects) {
    by_picks.push_back({select, 1, select.picks, rows, picks});
    rows += select.rows;
    picks += select.picks;
  }
  uint32_t* row_of = gpu.allocate<uint32_t>(picks);
  for_each_launch(by_picks, [&]<int kMost>(const Parts<kMost>& list, int64_t blocks) {
    launch(gpu, list_rows_kernel<kMost>, blocks, kBlockThreads, list, row_of, rows);
  });
  const InverseIndex inverse = invert_index(gpu, row_of, picks, rows);

  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    std::vector<Part> matrices = by_picks;
    std::erase_if(matrices, [&](const Part& part) { return part.select.dtype != dtype; });
    dispatch_float_or_double(dtype, [&]<typename T>() { launch_sums<T>(gpu, matrices, inverse); });
  }
}

}  // namespace oprack
