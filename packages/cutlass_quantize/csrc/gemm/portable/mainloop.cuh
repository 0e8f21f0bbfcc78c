// A warp's sums, and how it adds one step along k to them.
#pragma once

#include "gemm/portable/operands.cuh"

namespace oprack::portable {

template <Tile kTile>
class Mainloop {
  using Operands = OperandsOf<kTile>;
  using Product = std::conditional_t<Operands::kInput == Input::kInt8, int32_t, float>;
  static constexpr bool kPromotes = kTile.policies.promotes();

 public:
  static constexpr int kOctets = kTile.tokens / kOctet;
  using Value = std::conditional_t<kPromotes, float, Product>;
  Octet<Value> sums[kOctets];

  __device__ __forceinline__ Mainloop(const Arguments& a, const Place<kTile>& place)
      : a_(a), place_(place) {}

  __device__ __forceinline__ void add(int step, const uint8_t* stage) {
    if constexpr (!kPromotes) {
      sum_in_place(Operands(a_, place_, stage, step, 0, kTile.depth()));
    } else if constexpr (kTile.stages_blocks()) {
      promote_by_stage(step, stage);
    } else {
      promote_by_block(step, stage);
    }
  }

 private:
  // A group with few rows pays for few. Smaller steps would leave too little to overlap.
  __device__ __forceinline__ bool skips_from(int octet) const {
    return octet > 0 && octet % 4 == 0 && octet * kOctet >= place_.tokens;
  }

  __device__ __forceinline__ void sum_in_place(const Operands& operands) {
#pragma unroll
    for (int chunk = 0; chunk < Operands::kChunks; ++chunk) {
      const auto w = operands.weights(chunk);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (skips_from(octet)) break;
        Operands::multiply(sums[octet], w, operands.tokens(octet, chunk));
      }
    }
  }

  // `of_tokens(octet)` gives the scales of this lane's two tokens.
  template <typename OfTokens>
  __device__ __forceinline__ void promote(const Operands& operands, Vector<float, 4> of_channels,
                                          const OfTokens& of_tokens) {
    typename Operands::Weights w[Operands::kChunks];
#pragma unroll
    for (int chunk = 0; chunk < Operands::kChunks; ++chunk) w[chunk] = operands.weights(chunk);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (skips_from(octet)) break;
      Octet<Product> products;
#pragma unroll
      for (int chunk = 0; chunk < Operands::kChunks; ++chunk) {
        Operands::multiply(products, w[chunk], operands.tokens(octet, chunk));
      }
      const float2 by = of_tokens(octet);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[octet].values[i];
        sum = fmaf(products.values[i], of_channels[i / 2] * (i % 2 ? by.y : by.x), sum);
      }
    }
  }

  __device__ __forceinline__ static Vector<float, 4> ones() {
    const uint32_t one = __float_as_uint(1);
    return {{one, one, one, one}};
  }

  __device__ __forceinline__ void promote_by_stage(int step, const uint8_t* stage) {
    const bool scaled = a_.problem.w_blocks.data != nullptr;
    const float* of_w = reinterpret_cast<const float*>(stage + kTile.scales_at());
    const float2* of_x =
        reinterpret_cast<const float2*>(of_w + kThreads + place_.warp_along * kTile.tokens);
    promote(Operands(a_, place_, stage, step, 0, kTile.depth()),
            scaled ? Vector<float, 4>::load(of_w + threadIdx.x / 4 * 4) : ones(),
            [&](int octet) { return scaled ? of_x[4 * octet + in_quad()] : float2{1, 1}; });
  }

  // The step is multiplied once for each block of scales that it meets, with the rest masked.
  __device__ __forceinline__ void promote_by_block(int step, const uint8_t* stage) {
    const Gemm& p = a_.problem;
    const BlockScales &x = p.x_blocks, &w = p.w_blocks;
    const int first = step * kTile.depth(), columns = min(p.k - first, kTile.depth());
    const auto [first_block, skipped] = a_.group_size.divide(first);
    int block = first_block;
#pragma unroll 1
    for (int64_t begin = -int64_t(skipped); begin < columns;
         begin += a_.group_size.value, ++block) {
      Vector<float, 4> of_channels = ones();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = place_.channels_from(p, place_.warp_row() + 4 * quad() + i).first;
        if (w.data) of_channels[i] = w.data[w.first_of(place_.group, row) + block * w.depth_stride];
      }
      const auto of_token = [&](int i) {
        const int row = p.x_row(place_.token + min(i + 2 * in_quad(), place_.tokens - 1));
        return x.data[x.first_of(row) + block * x.depth_stride];
      };
      const int end = clamp(begin + a_.group_size.value, 0, columns);
      promote(Operands(a_, place_, stage, step, clamp(begin, 0, columns), end), of_channels,
              [&](int octet) {
                const int token = octet * kOctet;
                return x.data ? float2{of_token(token), of_token(token + 1)} : float2{1, 1};
              });
    }
  }

  const Arguments& a_;
  const Place<kTile>& place_;
};

}  // namespace oprack::portable
