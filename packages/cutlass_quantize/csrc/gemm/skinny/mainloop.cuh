// A warp's walk along k. In a step, each quad of lanes reads 64 bytes of each of its four channels.
// A sum does not depend on which column is which, so each lane multiplies the bytes that it read.
#pragma once

#include "gemm/int4.cuh"
#include "gemm/skinny/arguments.cuh"
#include "oprack/vector.cuh"

namespace oprack::skinny {

// Of 16 channels by 8 tokens. Lane i of a quad has the tokens 2i and 2i + 1 of one channel, and
// then those of a second.
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&w)[4], uint32_t x0,
                                    uint32_t x1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x0), "r"(x1));
}

// By pair of channels, and by 8 tokens.
template <int kOctets>
struct Sums {
  float values[2][kOctets][4] = {};
};

template <int kOctets>
class Mainloop {
 public:
  // Touches no global memory.
  __device__ __forceinline__ Mainloop(const Arguments& a, const Place& place) : a_(a) {
    const Gemm& p = a.problem;
    const int first = place.steps * place.warp_along >> a.along_shift;
    const int end = place.steps * (place.warp_along + 1) >> a.along_shift;
    left_ = place.warp_channel() < p.n ? end - first : 0;
    column_ = (place.first_step + first) * kStepColumns + Place::in_quad() * (kStepColumns / 4);
    channel_ = min(place.warp_channel() + 4 * Place::quad(), p.n - 4);
    weights_ = p.w.row<uint8_t>(channel_) + column_ / 2;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      x_at_[i] = a.memory.x_at + min(8 * i + Place::quad(), p.m - 1) * a.memory.x_pitch +
                 first * kStepColumns * 2 + Place::in_quad() * kVectorBytes;
    }
  }

  __device__ __forceinline__ void start() {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) load(ahead_[i], i);
  }

  __device__ __forceinline__ Sums<kOctets> run() {
    Sums<kOctets> sums;
#pragma unroll 1
    while (left_ > 0) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i >= left_) break;
        add(ahead_[i], i, sums);
        load(ahead_[i], i + kInFlight);
      }
      left_ -= kInFlight;
      column_ += kInFlight * kStepColumns;
      weights_ += kInFlight * kStepColumns / 2;
#pragma unroll
      for (int& at : x_at_) at += kInFlight * kStepColumns * 2;
    }
    return sums;
  }

 private:
  static constexpr int kInFlight = 2;
  using Words = Vector<uint32_t, 4>;
  using Scales = Vector<BFloat16, 4>;

  struct Step {
    Words weights[4];
    Scales scales, zeros;
  };

  __device__ __forceinline__ void load(Step& to, int step) const {
    constexpr uint64_t kEvictFirst = 0x12f0000000000000;
    const Gemm& p = a_.problem;
    if (step >= left_) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint4& w = to.weights[i].raw;
      asm volatile(
          "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
          : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
          : "l"(weights_ + i * p.w.stride + step * kStepColumns / 2), "l"(kEvictFirst));
    }
    const int group = (column_ + step * kStepColumns) >> a_.group_shift;
    to.scales = Scales::load(p.int4.scales.row<BFloat16>(group) + channel_);
    to.zeros = Scales::load(p.int4.zeros.row<BFloat16>(group) + channel_);
  }

  __device__ __forceinline__ void add(const Step& its, int step, Sums<kOctets>& sums) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Words x[kOctets];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        x[octet] = Words::load(shared_at<uint32_t>(x_at_[octet] + (4 * step + word) * 64));
      }
      const auto w = [&](int channel, int i) {
        const BFloat16 scale = its.scales[channel], zero = its.zeros[channel];
        const __nv_bfloat162 pair = __hfma2(nibbles_to_bf16(its.weights[channel][word] >> 4 * i),
                                            {scale, scale}, {zero, zero});
        return reinterpret_cast<const uint32_t&>(pair);
      };
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          const uint32_t fragment[] = {w(2 * pair, i), w(2 * pair + 1, i), w(2 * pair, i + 1),
                                       w(2 * pair + 1, i + 1)};
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            mma(sums.values[pair][octet], fragment, x[octet][i], x[octet][i + 1]);
          }
        }
      }
    }
  }

  const Arguments& a_;
  int left_;  // Steps. The next members are for the first of them.
  int column_, channel_;
  const uint8_t* weights_;
  int x_at_[kOctets];
  Step ahead_[kInFlight];
};

}  // namespace oprack::skinny
