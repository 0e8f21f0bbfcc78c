// From the sums to the output, 16 tokens at a time. They are rounded and transposed into shared
// memory. There each 16 threads take one token, and each of them 8 channels of both halves.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/epilogue.cuh"
#include "gemm/grouped/mainloop.cuh"
#include "oprack/codecs/fp8.cuh"

namespace oprack::grouped {

template <GemmPolicies kPolicies>
class Epilogue {
  using Shared = Memory<kPolicies>;
  using Halves = HalvesOf<kPolicies>;
  using Results = Vector<BFloat16, 8>;
  static constexpr bool kScalesRows = kPolicies == kFp8;

 public:
  __device__ __forceinline__ explicit Epilogue(const Arguments& a) : a_(a) {}

  // Starts to read the scales and the bias, which then arrive during the walk along k.
  __device__ __forceinline__ void begin(const Work& work, const typename Shared::Scales& scales) {
    if (kScalesRows && threadIdx.x < Shared::kTokens) token_scale_ = scales.of_tokens[threadIdx.x];
    if constexpr (!kPolicies.promotes()) read_channels(work);
  }

  __device__ __forceinline__ void finish(const Work& work, Halves& sums) {
    if constexpr (kPolicies.promotes()) read_channels(work);  // It had no registers to spare.
    if constexpr (kScalesRows) {
      float* to = Shared::get().tile_scales.of_tokens;
      if (threadIdx.x < Shared::kTokens) to[threadIdx.x] = token_scale_;
      sync_consumers();
    }
    const Gemm& p = a_.problem;
    const Activated& h = p.activated;
    Outputs to(p, work);
    // The usual cases have loops of their own, which are short enough for the instruction cache.
    if (h.values == nullptr) {
      each_round(work, sums, to, [](const Results&, const Results&) {});
    } else if (h.activation.is_swiglu()) {
      each_round(work, sums, to, [&](const Results& gates, const Results& ups) {
        Results values;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] = float(gates[i]) * quick_sigmoid(gates[i]) * float(ups[i]);
        write_activated(values, to, 0);
      });
    } else {
      each_round(work, sums, to, [&](const Results& first, const Results& second) {
#pragma unroll 1
        for (int half = 0; half <= !p.gated(); ++half) {
          Results values = first;
          if (half) values = second;
          write_activated(activate(h.activation, values, second), to, half);
        }
      });
    }
  }

 private:
  // Where this thread's share of a round goes.
  struct Outputs {
    int token, end, column;
    bool has[2];  // Whether the matrix reaches its channels of each half.
    BFloat16* out;
    int partner;

    __device__ __forceinline__ Outputs(const Gemm& p, const Work& work)
        : token(work.token + threadIdx.x / 16), end(work.token + work.tokens) {
      const int channel = threadIdx.x % 16 * 8;
      const Half first(p, work.channel, 0), second(p, work.channel, 1);
      column = first.first + channel;
      has[0] = channel < first.count, has[1] = channel < second.count;
      out = p.out ? static_cast<BFloat16*>(p.out) + column : nullptr;
      partner = second.first - first.first;
    }
    __device__ __forceinline__ bool exists(int half) const {
      return token < end && (half ? has[1] : has[0]);
    }
  };

  // The next round is laid out while this one is read.
  template <typename Activate>
  __device__ __forceinline__ void each_round(const Work& work, Halves& sums, Outputs& to,
                                             const Activate& activate_round) {
    const int n = a_.problem.n, rounds = ceil_div(work.tokens, kRound);
    float biases[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) biases[i] = float_of_bits(bias_bits_[i], a_.problem.bias_dtype);
    if (rounds > 0) lay_out<0>(sums, biases);
#pragma unroll 1
    for (int round = 1; round <= rounds; ++round, to.token += kRound) {
      sync_consumers();
      const unsigned token = threadIdx.x / 16, channel = threadIdx.x % 16 * 8;
      const Results first{vector_at(token, channel)}, second{vector_at(token, kHalf + channel)};
      buffer_ ^= 1;
      if (round < rounds) lay_out_one_of<1, Shared::kTokens / kRound>(round, sums, biases);
      if (to.out) {
        BFloat16* row = to.out + int64_t{to.token} * n;
        if (to.exists(0)) first.store(row);
        if (to.exists(1)) second.store(row + to.partner);
      }
      activate_round(first, second);
    }
  }

  __device__ __forceinline__ static void sync_consumers() {
    cutlass::arch::NamedBarrier::sync(kConsumers, 0);
  }
  // Eight channels of a token. The swizzle spreads a column over the banks.
  __device__ __forceinline__ uint4& vector_at(unsigned token, unsigned channel) const {
    return Shared::get().results[buffer_][token][channel / 8 ^ token % 8];
  }

  __device__ __forceinline__ void read_channels(const Work& work) {
    const Gemm& p = a_.problem;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int in_half = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4 + i % 2 * 8;
      const int row = work.group * p.n + Half(p, work.channel, i / 2).row(in_half);
      if constexpr (kScalesRows) channel_scales_[i] = p.w_scale[row];
      bias_bits_[i] = p.bias ? read_bits(p.bias, row, p.bias_dtype) : 0;
    }
  }

  // Registers cannot be indexed, so each round has its own copy of this.
  template <int kLow, int kHigh>
  __device__ __forceinline__ void lay_out_one_of(int round, Halves& sums,
                                                 const float (&biases)[4]) const {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    if constexpr (kHigh - kLow == 1) {
      lay_out<kLow * kRound>(sums, biases);
    } else if (round < kMiddle) {
      lay_out_one_of<kLow, kMiddle>(round, sums, biases);
    } else {
      lay_out_one_of<kMiddle, kHigh>(round, sums, biases);
    }
  }

  template <int kFirst>
  __device__ __forceinline__ void lay_out(Halves& sums, const float (&biases)[4]) const {
    const unsigned lane = threadIdx.x % kWarp;
    Vector<float, 4> by;
    if constexpr (kScalesRows) {
      by = Vector<float, 4>::load(Shared::get().tile_scales.of_tokens + kFirst + lane % 4 * 4);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int channel = 2 * half + i % 2;
        const float bias = biases[channel];
        const auto result = [&](int token) {
          float& sum = sums[half].values[kFirst / 2 + 2 * i + token];
          cute::warpgroup_fence_operand(sum);  // Or all rounds would be rounded ahead, and spill.
          if constexpr (!kScalesRows) return sum + bias;
          return fmaf(sum * by[i / 2 * 2 + token], channel_scales_[channel], bias);
        };
        reinterpret_cast<__nv_bfloat162&>(pairs[i]) = __floats2bfloat162_rn(result(0), result(1));
      }
      // Each 8 lanes give the rows of one 8 by 8 matrix.
      uint4& to = vector_at(lane / 16 * 8 + lane % 8,
                            half * kHalf + threadIdx.x / kWarp * 16 + lane / 8 % 2 * 8);
      cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                    reinterpret_cast<cute::uint128_t&>(to));
    }
  }

  // As `quantize_fp8_group` does, if it is to be quantized.
  __device__ __forceinline__ void write_activated(const Results& values, const Outputs& to,
                                                  int half) const {
    const Activated& h = a_.problem.activated;
    const bool exists = to.exists(half);
    const int64_t token = to.token;
    const unsigned column = to.column + half * kHalf;
    if (!kPolicies.scales_blocks() || h.block_scales == nullptr) {
      if (exists) values.store(static_cast<BFloat16*>(h.values) + token * h.stride + column);
      return;
    }
    float amax = exists ? magnitude(values) : 0;
#pragma unroll
    for (int step = 8; step > 0; step /= 2) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, step));
    if (!exists) return;
    const float multiplier = fp8_multiplier(amax, INFINITY);
    quantize<__NV_E4M3>(values, [=](float x) {
      return x * multiplier;
    }).store(static_cast<uint8_t*>(h.values) + token * h.stride + column);
    if (column % kHalf == 0) h.block_scales[column / kHalf * a_.problem.m + token] = 1 / multiplier;
  }

  const Arguments& a_;
  int buffer_ = 0;
  float token_scale_, channel_scales_[4];
  uint32_t bias_bits_[4];
};

}  // namespace oprack::grouped
