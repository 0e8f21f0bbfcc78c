// From the warps' sums to the output. They go through shared memory, where a thread adds up four
// channels of one token in a fixed order. The blocks of a cluster share that work.
#pragma once

#include "gemm/cluster.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/portable/mainloop.cuh"

namespace oprack::portable {

template <Tile kTile>
class Epilogue {
  using Value = typename Mainloop<kTile>::Value;
  using Results = Vector<BFloat16, 4>;

 public:
  // Starts to read the scales and the bias, which then arrive during the walk along k.
  __device__ __forceinline__ Epilogue(const Arguments& a, const Place<kTile>& place)
      : a_(a), place_(place) {
    const Gemm& p = a.problem;
    if (place.group < 0) return;
    const int i = threadIdx.x;
    if (i < kTile.channels) {
      const int64_t row = int64_t{place.group} * p.n + place.channels_from(p, i).first;
      channel_scale_ = p.w_scale[row];
      if (p.bias) bias_ = read_bits(p.bias, row, p.bias_dtype);
    }
    if (i < place.tokens && p.x_scale.data) token_scale_ = p.x_scale[p.x_row(place.token + i)];
  }

  __device__ __forceinline__ void finish(const Mainloop<kTile>& mainloop) const {
    const Gemm& p = a_.problem;
    __syncthreads();  // The stages have been read.
    lay_out(mainloop);
    a_.split_shift > 0 ? share_with_cluster() : __syncthreads();
    const int shift = std::countr_zero(unsigned{kTile.channels / 4}) - p.gated();
#pragma unroll 1
    for (int i = (threadIdx.x / kWarp << a_.split_shift | place_.part) * kWarp + lane();
         i < place_.tokens << shift; i += kThreads << a_.split_shift) {
      const int token = i >> shift;
      write(token, (i - (token << shift)) * 4);
    }
    // No block may leave while another can still reach into its shared memory.
    if (a_.split_shift > 0) meet_cluster();
  }

 private:
  __device__ __forceinline__ static Value* sums(int warp_along, int token) {
    return reinterpret_cast<Value*>(shared_memory()) +
           (warp_along * kTile.tokens + token) * kTile.sums_pitch();
  }
  __device__ __forceinline__ static float* channel_scales() {
    return reinterpret_cast<float*>(shared_memory() + kTile.sums_bytes());
  }
  __device__ __forceinline__ static float* biases() { return channel_scales() + kTile.channels; }
  __device__ __forceinline__ static float* token_scales() { return biases() + kTile.channels; }

  __device__ __forceinline__ void lay_out(const Mainloop<kTile>& mainloop) const {
    const Gemm& p = a_.problem;
#pragma unroll
    for (int i = 0; i < 2 * Mainloop<kTile>::kOctets; ++i) {
      const int token = i / 2 * kOctet + 2 * in_quad() + i % 2;
      Vector<Value, 4> four;
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] = mainloop.sums[i / 2].values[2 * j + i % 2];
      four.store(sums(place_.warp_along, token) + place_.warp_row() + 4 * quad());
    }
    if (threadIdx.x < kTile.channels) {
      channel_scales()[threadIdx.x] = channel_scale_ * p.alpha;
      biases()[threadIdx.x] = float_of_bits(bias_, p.bias_dtype);
    }
    if (threadIdx.x < kTile.tokens) token_scales()[threadIdx.x] = token_scale_;
  }

  __device__ __forceinline__ Results results(int token, int row) const {
    Value totals[4] = {};
    const auto add = [&](const Value* block) {
#pragma unroll
      for (int i = 0; i < kTile.warps_along(); ++i) {
        const auto more = Vector<Value, 4>::load(block + i * kTile.tokens * kTile.sums_pitch());
#pragma unroll
        for (int j = 0; j < 4; ++j) totals[j] += more[j];
      }
    };
    const Value* own = sums(0, token) + row;
    if (a_.split_shift == 0) add(own);
#pragma unroll 2
    for (int pair = 0; pair < 1 << a_.split_shift >> 1; ++pair) {
      add(in_block(own, 2 * pair));
      add(in_block(own, 2 * pair + 1));
    }
    const auto scales = Vector<float, 4>::load(channel_scales() + row);
    const auto bias = Vector<float, 4>::load(biases() + row);
    const float factor = OperandsOf<kTile>::factor(a_.problem), by = token_scales()[token];
    Results rounded;
#pragma unroll
    for (int j = 0; j < 4; ++j) rounded[j] = fmaf(totals[j] * factor * by, scales[j], bias[j]);
    return rounded;
  }

  __device__ __forceinline__ static void store(const Results& values, BFloat16* to, int count) {
    if (count >= 4 && aligned_to(sizeof(values), to)) return values.store(to);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < count) to[j] = values[j];
    }
  }

  __device__ __forceinline__ void write(int token, int row) const {
    const Gemm& p = a_.problem;
    const int channel = place_.channel + row, width = p.activated_width();
    if (channel >= width) return;
    Results gates_and_ups[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i > p.gated()) break;
      gates_and_ups[i] = results(token, row + i * kTile.channels / 2);
      if (p.out == nullptr) continue;
      BFloat16* to = static_cast<BFloat16*>(p.out) + int64_t{place_.token + token} * p.n;
      store(gates_and_ups[i], to + i * width + channel, width - channel);
    }
    if (const Activated& h = p.activated; h.values) {
      BFloat16* to = static_cast<BFloat16*>(h.values) + int64_t{place_.token + token} * h.stride;
      store(activate(h.activation, gates_and_ups[0], gates_and_ups[1]), to + channel,
            width - channel);
    }
  }

  const Arguments& a_;
  const Place<kTile>& place_;
  float channel_scale_ = 1, token_scale_ = 1;
  uint32_t bias_ = 0;
};

}  // namespace oprack::portable
