#pragma once

#include "oprack/parallel_cpu.h"
#include "permute/copy_rows.h"

namespace oprack {

template <typename Origin>
void copy_rows_cpu(const CopyRows& p, const Origin& origin) {
  const int64_t width = p.source.width;
  parallel_each(p.rows, width / 4, [&](int64_t row) {
    char* to = static_cast<char*>(p.out) + row * width;
    const int64_t from = origin(row);
    if (from >= 0) std::copy_n(p.source.row<char>(from), width, to);
    if (from == kZeroRow) std::fill_n(to, width, 0);
  });
}

}  // namespace oprack
