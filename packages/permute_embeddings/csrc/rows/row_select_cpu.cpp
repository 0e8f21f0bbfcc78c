#include <cstring>

#include "oprack/simd_cpu.h"
#include "rows/row_select.h"
#include "sparse/inverse_index_cpu.h"
#include "sparse/segment_copy_cpu.h"

namespace oprack {
namespace {

// The running sum of one count over all matrices.
std::vector<int64_t> starts_of(const std::vector<RowSelect>& selects, int64_t RowSelect::* count) {
  std::vector<int64_t> starts{0};
  for (const RowSelect& select : selects) starts.push_back(starts.back() + select.*count);
  return starts;
}

// Calls `body(matrix, first, range)` in parallel, where `range` counts on from `first`, its start.
template <typename Body>
void for_ranges(const std::vector<RowSelect>& selects, const std::vector<int64_t>& starts,
                const Body& body) {
  int64_t widest = 0;
  for (const RowSelect& select : selects) widest = std::max(widest, select.row_bytes);
  for_chunks_cpu(starts, selects.size(), starts.back(), widest / 4 + 4, body);
}

}  // namespace

void select_rows_cpu(const std::vector<RowSelect>& selects, const ErrorSink& bad_index) {
  for_ranges(selects, starts_of(selects, &RowSelect::picks),
             [&](int64_t m, int64_t first, Range range) {
               const RowSelect select = selects[m];
               for (int64_t i = range.begin - first; i < range.end - first; ++i) {
                 const int64_t row = select.indices[i];
                 if (!in_range(row, select.rows)) return bad_index.report(m, i, row);
                 std::memcpy(select.target + i * select.target_stride,
                             select.source + row * select.source_stride, select.row_bytes);
               }
             });
}

void add_selected_rows_cpu(const std::vector<RowSelect>& selects) {
  const std::vector<int64_t> picks = starts_of(selects, &RowSelect::picks);
  const std::vector<int64_t> rows = starts_of(selects, &RowSelect::rows);
  std::vector<uint32_t> row_of(picks.back());
  for_ranges(selects, picks, [&](int64_t m, int64_t first, Range range) {
    for (int64_t pick = range.begin; pick < range.end; ++pick) {
      const int64_t row = selects[m].indices[pick - first];
      row_of[pick] = in_range(row, selects[m].rows) ? rows[m] + row : rows.back();
    }
  });
  const HostInverseIndex inverse(row_of.data(), picks.back(), rows.back());
  for_ranges(selects, rows, [&](int64_t m, int64_t first, Range range) {
    const RowSelect select = selects[m];
    dispatch_float_or_double(select.dtype, [&]<typename T>() {
      const auto from = [&](uint32_t pick) {
        return reinterpret_cast<const T*>(select.source + (pick - picks[m]) * select.source_stride);
      };
      vectorized([&] {
        for (int64_t row = range.begin; row < range.end; ++row) {
          T* out = reinterpret_cast<T*>(select.target + (row - first) * select.target_stride);
          inverse.add(row, out, select.row_bytes / sizeof(T), from);
        }
      });
    });
  });
}

}  // namespace oprack
