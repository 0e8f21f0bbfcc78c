#include <cstring>

#include "column_copy.h"
#include "oprack/dispatch.h"
#include "oprack/parallel.h"

namespace oprack {
namespace {

// A run of destination columns that the same segments cover: none, one or several.
struct Piece {
  const Block* destination;
  int64_t column, width;
  std::vector<Block> sources;  // Each starts at the piece's first column.
};

std::vector<Piece> cut_into_pieces(const ColumnCopy& copy, const std::vector<Block>& blocks) {
  std::vector<std::vector<int64_t>> cuts(copy.destinations);
  std::vector<std::vector<int64_t>> members(copy.destinations);
  for (int64_t i = 0; i < copy.segments; ++i) {
    const Segment s = copy.segment(i);
    if (!copy.fits(s, blocks.data())) continue;
    members[s.destination].push_back(i);
    cuts[s.destination].push_back(s.destination_column);
    cuts[s.destination].push_back(s.destination_column + s.width);
  }
  std::vector<Piece> pieces;
  for (int d = 0; d < copy.destinations; ++d) {
    const Block* destination = &blocks[copy.sources + d];
    std::vector<int64_t>& at = cuts[d];
    at.insert(at.end(), {0, destination->width});
    std::ranges::sort(at);
    at.erase(std::unique(at.begin(), at.end()), at.end());
    const size_t first = pieces.size();
    for (size_t i = 0; i + 1 < at.size(); ++i) {
      pieces.push_back({destination, at[i], at[i + 1] - at[i], {}});
    }
    std::vector<int64_t> owners(at.size(), -1);
    for (const int64_t member : members[d]) {
      const Segment s = copy.segment(member);
      size_t i = std::ranges::lower_bound(at, s.destination_column) - at.begin();
      for (; at[i] < s.destination_column + s.width; ++i) {
        if (owners[i] >= 0 && !copy.reverse) copy.overlap.report(owners[i], member);
        owners[i] = member;
        Block source = blocks[s.source];
        source.data += (s.source_column + at[i] - s.destination_column) * copy.element_bytes;
        pieces[first + i].sources.push_back(source);
      }
    }
  }
  return pieces;
}

template <typename T>
void add_sources(const Piece& piece, int64_t row, T* out) {
  for (int64_t i = 0; i < piece.width; ++i) {
    Accumulator<T> sum = 0;
    for (const Block& source : piece.sources) {
      sum += static_cast<Accumulator<T>>(
          reinterpret_cast<const T*>(source.data)[row * source.stride + i]);
    }
    out[i] = sum;
  }
}

}  // namespace

void column_copy_cpu(const ColumnCopy& copy, const std::vector<Block>& blocks) {
  copy.audit(blocks.data(), 0, 1);
  const std::vector<Piece> pieces = cut_into_pieces(copy, blocks);
  int64_t columns = 0;
  for (const Piece& piece : pieces) columns += piece.width;
  const int64_t size = copy.element_bytes;
  parallel_each(copy.rows, columns, [&](int64_t row) {
    for (const Piece& piece : pieces) {
      char* out = piece.destination->data + (row * piece.destination->stride + piece.column) * size;
      if (piece.sources.size() == 1) {
        const Block& source = piece.sources[0];
        std::memcpy(out, source.data + row * source.stride * size, piece.width * size);
      } else if (piece.sources.empty() || !copy.reverse) {
        std::memset(out, 0, piece.width * size);
      } else {
        dispatch_float_or_double(
            copy.dtype, [&]<typename T>() { add_sources(piece, row, reinterpret_cast<T*>(out)); });
      }
    }
  });
}

}  // namespace oprack
