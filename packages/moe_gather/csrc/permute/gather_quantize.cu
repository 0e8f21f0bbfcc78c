#include "permute/gather_quantize.h"

#include "oprack/codecs/fp8_rows.cuh"
#include "oprack/launch.cuh"
#include "routing/scores.h"

namespace oprack {
namespace {

template <typename T, int kVectorWidth>
struct TokenSource {
  static constexpr int kWidth = kVectorWidth;
  using Loaded = Vector<T, kWidth>;
  const T* row;

  __device__ __forceinline__ Loaded load(int64_t column) const {
    return Loaded::load(row + column);
  }
  __device__ __forceinline__ static Loaded values(const Loaded& loaded) { return loaded; }
};

// A block writes `run` pairs. Rounding keeps order, so the largest magnitude of a scaled token is
// that of the token, scaled.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    gather_quantize_kernel(const __grid_constant__ GatherScale p, const int64_t* order, int run,
                           const __grid_constant__ Fp8Rows out) {
  enter_kernel();
  const int64_t first = int64_t{blockIdx.x} * run;
  const int count = clamp(p.routing.pairs.get() - first, 0, run);
  for (int64_t pair = first + count; pair < min(first + run, p.routing.pairs.all); ++pair) {
    zero_row<kWidth>(out, pair);
  }
  if (count == 0) return;

  // In every warp, lane i looks up pair i. A bad pair becomes a row of zeros.
  const int64_t place = first + min(static_cast<int>(threadIdx.x % kWarp), count - 1);
  const int64_t own_pair = order == nullptr ? place : order[place];
  int64_t own_token, expert;
  if (!p.routing.read(own_pair, own_token, expert)) own_token = -1;

  HeldRow<TokenSource<T, kWidth>> row;
  const auto load = [&](int64_t token) {
    row.load({p.x.row<T>(token < 0 ? 0 : token)}, token < 0 ? 0 : p.x.width);
  };
  int64_t token = __shfl_sync(~0u, own_token, 0);
  load(token);
  const float own_score = own_token < 0 ? 0 : load_score(p.scores, own_token, expert);
  const float limit = out.limit.get();

  for (int i = 0; i < count;) {
    const float amax = row.find_amax();
    const int64_t held = token;
    while (i < count && token == held) {
      const float score = __shfl_sync(~0u, own_score, i);
      row.write(out, __shfl_sync(~0u, own_pair, i), score, fabsf(score) * amax, limit);
      token = __shfl_sync(~0u, own_token, ++i % kWarp);
    }
    if (i < count) load(token);
  }
}

// The same for a run of 1, in half the registers.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kMaxRowThreads)
    gather_quantize_one_kernel(const __grid_constant__ GatherScale p,
                               const __grid_constant__ Fp8Rows out) {
  enter_kernel();
  if (blockIdx.x >= p.routing.pairs.get()) return zero_row<kWidth>(out, blockIdx.x);
  int64_t token, expert;
  const bool good = p.routing.read(blockIdx.x, token, expert);
  HeldRow<TokenSource<T, kWidth>> row;
  row.load({p.x.row<T>(good ? token : 0)}, good ? p.x.width : 0);
  const float score = good ? load_score(p.scores, token, expert) : 0;
  const float limit = out.limit.get();
  row.write(out, blockIdx.x, score, fabsf(score) * row.find_amax(), limit);
}

}  // namespace

void launch_gather_quantize(const Gpu& gpu, const GatherScale& p, const int64_t* order, int run,
                            const Fp8Rows& out) {
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_vector<T>(p.x.vectorizable<T>(), [&]<int kWidth>() {
      const int threads = plan_row_threads(p.x.width / kWidth);
      const int64_t blocks = ceil_div(p.routing.pairs.all, run);
      if (run == 1)
        return launch(gpu, gather_quantize_one_kernel<T, kWidth>, blocks, threads, p, out);
      launch(gpu, gather_quantize_kernel<T, kWidth>, blocks, threads, p, order, run, out);
    });
  });
}

}  // namespace oprack
