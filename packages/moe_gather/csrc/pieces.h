// Rows are cut into pieces, each moved by a few lanes, so that wide and narrow rows both fill a
// GPU.
#pragma once

#include "oprack/arithmetic.h"

namespace oprack {

// A piece has `lanes` x kPieceVectors vectors.
inline constexpr int kPieceVectors = 2;
inline constexpr int kPieceThreads = 128;

struct Cut {
  int lanes;
  Divisor pieces;  // Of a row. An empty row has one.

  explicit Cut(int64_t vectors_per_row)
      : lanes(power_of_two_within(ceil_div(vectors_per_row, kPieceVectors), 1, kWarp)),
        pieces(std::max<int64_t>(ceil_div(vectors_per_row, lanes * kPieceVectors), 1)) {}

  int64_t blocks(int64_t rows) const {
    return ceil_div(rows * pieces.value * lanes, kPieceThreads);
  }
};

}  // namespace oprack
