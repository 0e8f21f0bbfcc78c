#include <cute/arch/copy_sm90.hpp>
#include <utility>

#include "gemm/hopper/arguments.cuh"
#include "gemm/hopper/tensor_map.cuh"
#include "gemm/launch.cuh"

namespace oprack {
namespace {

constexpr int kSharedBytesOfSm = 228 << 10;
constexpr int kReservedBytesOfBlock = 1 << 10;

// Each kernel is allowed all of an SM's shared memory.
const void* ready_kernel(const Gpu& gpu, const Tile& tile) {
  static std::atomic<uint64_t> ready_on[kTileCount];
  const size_t index = std::ranges::find(kTiles, tile) - kTiles;
  allow_shared_memory(gpu, gemm_kernels[index], kSharedBytesOfSm - kReservedBytesOfBlock,
                      ready_on[index]);
  return gemm_kernels[index];
}

void describe_scales(GemmArguments& a) {
  const Gemm& p = a.problem;
  const Tile& tile = a.plan.tile;
  if (p.policies.scales_blocks()) {
    a.group_shift = shift_for(p.x_blocks.depth, p.k);
    a.scale_bytes =
        round_up((tile.x_block_scales() + tile.w_block_scales()) * sizeof(float), kVectorBytes);
  } else if (p.policies.upconverts()) {
    a.group_shift = shift_for(p.int4.size, p.k);
    const int groups = std::max(tile.depth() >> a.group_shift, 1);
    const int bytes = p.int4.dtype == DType::kFloat32 ? 4 : 2;
    a.scales = map_of(p.int4.scales, bytes, groups, tile.channels, false);
    a.zeros = map_of(p.int4.zeros, bytes, groups, tile.channels, false);
    a.scale_bytes = 2 * groups * tile.channels * bytes;
  }
}

// Measured on an H100. Weights that few tokens need are read at about one time, and should not push
// the tokens out of L2. A longer prefetch holds up the loads behind it.
void set_cache_hints(GemmArguments& a, const Gemm& p) {
  using Hint = cute::TMA::CacheHintSm90;
  const Tile& tile = a.plan.tile;
  const int tokens = p.m / p.groups.count;
  a.x_cache_hint = a.w_cache_hint = uint64_t(Hint::EVICT_NORMAL);
  if (tokens <= 512) {
    (tile.swaps_ab() ? a.x_cache_hint : a.w_cache_hint) = uint64_t(Hint::EVICT_FIRST);
  }
  if (tokens <= 64 && !tile.swaps_ab()) {
    a.prefetched = (p.policies.upconverts() ? 256 : 512) / tile.channels;
  }
  a.band = 2048 / (tile.tokens << (a.plan.share == Share::kWeights));
}

}  // namespace

void launch_gemm(const Gpu& gpu, const Gemm& p, const GemmPlan& plan) {
  const Tile& tile = plan.tile;
  GemmArguments a{.problem = p, .plan = plan};
  if (tile.swaps_ab()) {
    std::swap(a.problem.m, a.problem.n);
    std::swap(a.problem.x, a.problem.w);
  }
  a.pair_shift = plan.pair() - 1;
  a.split_shift = std::countr_zero(unsigned(plan.split));
  set_cache_hints(a, p);
  // Each half of a shared operand starts at a multiple of 8 rows, where the swizzle repeats.
  const bool shares_x = plan.share == Share::kTokens, shares_w = plan.share == Share::kWeights;
  a.x_rows = std::min<int64_t>(tile.tokens, round_up(a.problem.x.rows, shares_x ? 16 : 1));
  a.w_rows = std::min<int64_t>(tile.channels, round_up(a.problem.w.rows, shares_w ? 16 : 1));
  a.x = map_of(a.problem.x, 1, a.x_rows >> shares_x, kSlabBytes);
  a.w = map_of(a.problem.w, 1, a.w_rows >> shares_w, tile.w_row_bytes());
  a.out_is_mapped = p.output_is_aligned();
  if (a.out_is_mapped) {
    const Matrix out{p.out, p.m, p.n, p.n};
    a.out = tile.swaps_ab() ? map_of(out, 2, kMmaChannels, tile.subtile_tokens())
                            : map_of(out, 2, tile.subtile_tokens(), kMmaChannels);
  }
  describe_scales(a);

  const int room = kSharedBytesOfSm / plan.resident - kReservedBytesOfBlock - tile.stages_at();
  a.stages = clamp(room / (tile.stage_bytes() + a.scale_bytes), 2, kMaxStages);

  launch_in_clusters(gpu, ready_kernel(gpu, tile), plan.blocks, plan.cluster(), tile.threads(),
                     tile.stages_at() + a.stages * (tile.stage_bytes() + a.scale_bytes), a);
}

}  // namespace oprack
