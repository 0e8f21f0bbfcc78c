// `matrix[indices]` for many matrices at once, each with its own width and dtype.
#pragma once

#include <vector>

#include "oprack/gpu.h"

namespace oprack {

// Sizes are in bytes. In the forward, `source` is the matrix and `target` the selection. In the
// backward, `source` is the selection's gradient and `target` the matrix's.
struct RowSelect {
  const char* source;
  char* target;
  int64_t source_stride, target_stride, row_bytes;
  IndexView indices;
  int64_t picks, rows;  // Of the selection, and of the matrix.
  DType dtype;

  int widest_access() const {
    return oprack::widest_access(source, target, source_stride, target_stride, row_bytes);
  }
};

// `bad_index` reports the matrix, the position among its indices, and the value.
void select_rows_cpu(const std::vector<RowSelect>& selects, const ErrorSink& bad_index);
void launch_select_rows(const Gpu& gpu, const std::vector<RowSelect>& selects,
                        const ErrorSink& bad_index);

// Bad indices, which the forward has reported, get no gradient.
void add_selected_rows_cpu(const std::vector<RowSelect>& selects);
void launch_add_selected_rows(const Gpu& gpu, const std::vector<RowSelect>& selects);

}  // namespace oprack
