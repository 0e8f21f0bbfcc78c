#include <cstring>

#include "columns/column_copy.h"
#include "oprack/dispatch.h"
#include "oprack/parallel_cpu.h"

namespace oprack {
namespace {

// A run of destination columns that the same segments cover: none, one or several.
struct Chunk {
  const Block* destination;
  int64_t column, width;
  std::vector<Block> sources;  // Each starts at the chunk's first column.
};

std::vector<Chunk> cut_into_chunks(const ColumnCopy& copy, const std::vector<Block>& blocks) {
  std::vector<std::vector<int64_t>> cuts(copy.destinations);
  std::vector<std::vector<int64_t>> members(copy.destinations);
  for (int64_t i = 0; i < copy.segments; ++i) {
    const Segment s = copy.segment(i);
    if (!copy.fits(s, blocks.data())) continue;
    members[s.destination].push_back(i);
    cuts[s.destination].push_back(s.destination_column);
    cuts[s.destination].push_back(s.destination_column + s.width);
  }
  std::vector<Chunk> chunks;
  for (int d = 0; d < copy.destinations; ++d) {
    const Block* destination = &blocks[copy.sources + d];
    std::vector<int64_t>& at = cuts[d];
    at.insert(at.end(), {0, destination->width});
    std::ranges::sort(at);
    at.erase(std::unique(at.begin(), at.end()), at.end());
    const size_t first = chunks.size();
    for (size_t i = 0; i + 1 < at.size(); ++i) {
      chunks.push_back({destination, at[i], at[i + 1] - at[i], {}});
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
        chunks[first + i].sources.push_back(source);
      }
    }
  }
  return chunks;
}

template <typename T>
void add_sources(const Chunk& chunk, int64_t row, T* out) {
  for (int64_t i = 0; i < chunk.width; ++i) {
    Accumulator<T> sum = 0;
    for (const Block& source : chunk.sources) {
      sum += static_cast<Accumulator<T>>(
          reinterpret_cast<const T*>(source.data)[row * source.stride + i]);
    }
    out[i] = sum;
  }
}

}  // namespace

void column_copy_cpu(const ColumnCopy& copy, const std::vector<Block>& blocks) {
  copy.audit(blocks.data(), 0, 1);
  const std::vector<Chunk> chunks = cut_into_chunks(copy, blocks);
  int64_t columns = 0;
  for (const Chunk& chunk : chunks) columns += chunk.width;
  const int64_t size = copy.element_bytes;
  parallel_each(copy.rows, columns, [&](int64_t row) {
    for (const Chunk& chunk : chunks) {
      char* out = chunk.destination->data + (row * chunk.destination->stride + chunk.column) * size;
      if (chunk.sources.size() == 1) {
        const Block& source = chunk.sources[0];
        std::memcpy(out, source.data + row * source.stride * size, chunk.width * size);
      } else if (chunk.sources.empty() || !copy.reverse) {
        std::memset(out, 0, chunk.width * size);
      } else {
        dispatch_float_or_double(
            copy.dtype, [&]<typename T>() { add_sources(chunk, row, reinterpret_cast<T*>(out)); });
      }
    }
  });
}

}  // namespace oprack
