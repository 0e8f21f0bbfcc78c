#include "gemm/launch.cuh"

#include "gemm/portable/arguments.cuh"

namespace oprack::portable {

void launch_gemm(const Gpu& gpu, const Gemm& p, const Plan& plan) {
  if (plan.blocks > INT32_MAX) throw std::runtime_error("the GEMM needs more than 2^31 GPU blocks");
  const Tile& tile = plan.tile;
  const int group_size = std::max(p.scaled_columns(), 1), shift = shift_for(group_size, p.k);
  const Arguments a{.problem = p,
                    .group_size = Divisor(group_size),
                    .group_shift = shift,
                    .split_shift = std::countr_zero(unsigned(plan.split)),
                    .across = unsigned(ceil_div(p.activated_width(), tile.channels >> p.gated())),
                    .band = unsigned(std::max(1024 / tile.tokens, 1)),
                    .prefetched = gpu.overlap_launches ? plan.prefetched : 0,
                    .whole_steps = p.operands_are_aligned() ? p.k / tile.depth() : 0,
                    .leaves_room = plan.leaves_room};

  static std::atomic<uint64_t> ready_on[kTileCount];
  const size_t index = std::ranges::find(kTiles, tile) - kTiles;
  allow_shared_memory(gpu, kernels[index], gpu.shared_bytes, ready_on[index]);
  launch_in_clusters(gpu, kernels[index], plan.blocks, plan.split, kThreads, plan.shared_bytes, a);
}

}  // namespace oprack::portable
