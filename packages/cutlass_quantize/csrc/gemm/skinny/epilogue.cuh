// Adds up the sums of a cluster's warps in a fixed order, and writes them. Each block owns an equal
// share of the channels, and the warps send their sums to the owners.
#pragma once

#include "gemm/skinny/mainloop.cuh"
#include "oprack/floats.h"

namespace oprack::skinny {

class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Arguments& a, const Place& place)
      : a_(a), place_(place), quads_shift_(3 + a.across_shift - a.split_shift) {}

  __device__ __forceinline__ void load_bias() const {
    const Gemm& p = a_.problem;
    if (threadIdx.x >= 4 << quads_shift_) return;
    const int channel = min(first_owned() + int(threadIdx.x), p.n - 1);
    shared_at<float>(a_.memory.bias_at)[threadIdx.x] =
        p.bias ? load_float(p.bias, channel, p.bias_dtype) : 0;
  }

  template <int kOctets>
  __device__ __forceinline__ void send(const Sums<kOctets>& sums) const {
    const int m = a_.problem.m, quad = place_.warp_across * (kWarp / 4) + Place::quad();
    const int source = (place_.part << a_.along_shift) + place_.warp_along;
    float4* to = shared_at<float4>(0) + (source * m << quads_shift_) + in_share(quad);
    if (a_.split_shift > 0) {
      to = static_cast<float4*>(__cluster_map_shared_rank(to, quad >> quads_shift_));
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int token = i / 2 * 8 + 2 * Place::in_quad() + i % 2;
      const auto &low = sums.values[0][i / 2], &high = sums.values[1][i / 2];
      if (token >= m) continue;
      to[token << quads_shift_] = {low[i % 2], low[2 + i % 2], high[i % 2], high[2 + i % 2]};
    }
  }

  __device__ __forceinline__ void write() const {
    const Gemm& p = a_.problem;
    const int count = p.m << quads_shift_, sources = 1 << (a_.along_shift + a_.split_shift);
#pragma unroll 1
    for (int at = threadIdx.x; at < count; at += kSkinnyThreads) {
      const int channel = first_owned() + 4 * in_share(at);
      if (channel >= p.n) continue;
      float totals[4] = {};
      const auto add = [&](const float* from) {
        const auto more = Vector<float, 4>::load(from);
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[i] += more[i];
      };
#pragma unroll 4
      for (int source = 0; source < sources; ++source) {
        add(shared_at<float>(0) + 4 * (source * count + at));
      }
      add(shared_at<float>(a_.memory.bias_at) + 4 * in_share(at));
      Vector<BFloat16, 4> results;
#pragma unroll
      for (int i = 0; i < 4; ++i) results[i] = totals[i];
      results.store(static_cast<BFloat16*>(p.out) + int64_t{at >> quads_shift_} * p.n + channel);
    }
  }

 private:
  __device__ __forceinline__ int in_share(int quad) const {
    return quad & ((1 << quads_shift_) - 1);
  }
  __device__ __forceinline__ int first_owned() const {
    return place_.block_channel + (4 * place_.part << quads_shift_);
  }

  const Arguments& a_;
  const Place& place_;
  const int quads_shift_;  // A block owns 2^this times four channels.
};

}  // namespace oprack::skinny
