#include "forward/copy_blocks.h"

#include "oprack/launch.cuh"

namespace oprack {
namespace {

constexpr int kThreads = 256;
constexpr int kChunkBytes = 16384;

template <typename Word>
__device__ __forceinline__ void copy_chunk(const BlockCopy::Bytes& bytes, int64_t begin) {
  const int64_t end = min(begin + kChunkBytes, bytes.count);
#pragma unroll 4
  for (int64_t at = begin + threadIdx.x * sizeof(Word); at < end; at += kThreads * sizeof(Word)) {
    *reinterpret_cast<Word*>(bytes.to + at) =
        bytes.from ? *reinterpret_cast<const Word*>(bytes.from + at) : Word{};
  }
}

__global__ void copy_blocks_kernel(BlockCopy p, unsigned chunks) {
  enter_kernel();
  const int64_t begin = int64_t{blockIdx.x % chunks} * kChunkBytes;
  const BlockCopy::Bytes bytes = p.block(blockIdx.x / chunks, begin + threadIdx.x == 0);
  if (const int64_t i = blockIdx.x / chunks; begin == 0 && !p.gather) {
    for (int64_t j = threadIdx.x; j < i; j += kThreads) p.check_apart(i, j);
  }
  if (aligned_to(kVectorBytes, bytes.to, bytes.from, bytes.count)) {
    copy_chunk<uint4>(bytes, begin);
  } else {
    copy_chunk<uint16_t>(bytes, begin);
  }
}

}  // namespace

void launch_copy_blocks(const Gpu& gpu, const BlockCopy& p) {
  const int64_t chunks = std::max<int64_t>(1, ceil_div(p.longest * p.element_bytes, kChunkBytes));
  launch(gpu, copy_blocks_kernel, p.count * chunks, kThreads, p, chunks);
}

}  // namespace oprack
