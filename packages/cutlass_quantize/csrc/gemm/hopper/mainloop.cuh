// A warpgroup's walk along k: turning stages into sums.
#pragma once

#include "gemm/hopper/factors.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/wgmma.cuh"

namespace oprack {

// `Upconverter` is void unless the weights are INT4.
template <Tile kTile, typename Upconverter>
class Mainloop {
 public:
  static constexpr int kStrips = kTile.strips();
  using Strips = Sums<kTile>[kStrips];

  __device__ __forceinline__ Mainloop(const GemmArguments& a, const ClusterPlace& place,
                                      int warpgroup)
      : a_(a),
        pipeline_(a, place),
        steps_(place.end_step - place.first_step),
        first_strip_(warpgroup * kStrips) {}

  // Waits for the next tile, and says whether there is one.
  __device__ __forceinline__ bool next(Work& work) const {
    pipeline_.wait_until_full();
    work = pipeline_.work();
    return work.first_w_row >= 0;
  }

  // Calls `meanwhile()` once, early, and where it can while the tensor cores are busy.
  template <typename Meanwhile>
  __device__ __forceinline__ void run(Strips& sums, Meanwhile meanwhile) {
    if constexpr (kTile.policies.promotes()) {
      meanwhile();
#pragma unroll
      for (Sums<kTile>& strip : sums) strip = {};
      if constexpr (kTile.heavy()) {
        promote_looking_ahead(sums);
      } else {
        promote_each_stage(sums[0]);
      }
    } else {
      sum_in_place(sums, meanwhile);
    }
  }

 private:
  __device__ __forceinline__ void issue_strip(int strip, Products<kTile>& sums, bool add) const {
    const Slab x(pipeline_.x());
    const Slab w(pipeline_.w() + (first_strip_ + strip) * kMmaChannels * kSlabBytes);
#pragma unroll
    for (int at = 0; at < kSlabBytes; at += kMmaBytes) {
      Wgmma<kTile.policies.operands.x, kTile.tokens>::issue(w.at(at), x.at(at), sums,
                                                            add || at > 0);
    }
  }

  // Half a stage of INT4 weights. With more than two such batches in a loop's body, ptxas waits
  // after each instruction, and says so in its note C7513.
  __device__ __forceinline__ void issue_upconverted(Upconverter* upconverter, int half,
                                                    Products<kTile>& sums, bool add) const {
    uint32_t w[Upconverter::kMmas][4];
    upconverter->upconvert(half, w);
    const Slab x(pipeline_.x());
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < Upconverter::kMmas; ++i) {
      const int at = (half * Upconverter::kMmas + i) * kMmaBytes;
      const int in_stage = at / kSlabBytes * kTile.tokens * kSlabBytes + at % kSlabBytes;
      Wgmma<kTile.policies.operands.x, kTile.tokens>::issue(w[i], x.at(in_stage), sums,
                                                            add || i > 0);
    }
  }

  // One batch of instructions always stays in flight: INT4 weights are upconverted behind it, and a
  // stage is released only once the first batch of the next has been issued.
  template <typename Meanwhile>
  __device__ __forceinline__ void sum_in_place(Strips& sums, Meanwhile meanwhile) {
    int previous = 0;
#pragma unroll
    for (Sums<kTile>& strip : sums) strip.pin();
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, pipeline_.advance()) {
      const auto end_first_batch = [&] {
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        __builtin_expect(step > 0, true) ? pipeline_.release(previous) : meanwhile();
      };
      pipeline_.wait_until_full();
      if constexpr (!kTile.policies.upconverts()) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) issue_strip(strip, sums[strip], step > 0);
        end_first_batch();
      } else {
        Upconverter upconverter(a_, pipeline_, first_strip_);
        issue_upconverted(&upconverter, 0, sums[0], step > 0);
        end_first_batch();
        issue_upconverted(&upconverter, 1, sums[0], true);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
      }
      previous = pipeline_.stage();
    }
    cute::warpgroup_wait<0>();
    pipeline_.release(previous);
#pragma unroll
    for (Sums<kTile>& strip : sums) strip.pin();
  }

  __device__ __forceinline__ void start_products(int strip, Products<kTile>& products) const {
    products.pin();
    if constexpr (kTile.policies.upconverts()) {
      Upconverter upconverter(a_, pipeline_, first_strip_);
      issue_upconverted(&upconverter, 0, products, false);
      issue_upconverted(&upconverter, 1, products, true);
    } else {
      cute::warpgroup_arrive();
      issue_strip(strip, products, false);
    }
    cute::warpgroup_commit_batch();
  }

  // While this warpgroup adds a stage's products to its sums, another has the tensor cores.
  __device__ __forceinline__ void promote_each_stage(Sums<kTile>& sums) {
    static_assert(kStrips == 1);
    Products<kTile> products;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, pipeline_.advance()) {
      pipeline_.wait_until_full();
      start_products(0, products);
      CopiedScales scales(pipeline_, first_strip_);
      cute::warpgroup_wait<0>();
      products.pin();
      scales.multiply_after(products[0], a_.stages > 0);
      pipeline_.release(pipeline_.stage());
#pragma unroll
      for (int i = 0; i < Sums<kTile>::kCount; ++i) {
        sums.values[i] = fmaf(products[i], scales[i], sums.values[i]);
      }
    }
  }

  // The same, for tiles that are bound by arithmetic. The wait for the next stage and the read of
  // its factors happen behind this stage's last products, at the price of a later release.
  __device__ __forceinline__ void promote_looking_ahead(Strips& sums) {
    Products<kTile> products;
    Factors<kTile> next = factors_of_stage();
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const Factors<kTile> factors = next;
      const int stage = pipeline_.stage();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        start_products(strip, products);
        if (strip == kStrips - 1) {
          pipeline_.advance();
          if (step + 1 < steps_) pipeline_.wait_until_full();
          next = factors_of_stage();  // After the last stage, they go unused.
        }
        cute::warpgroup_wait<0>();
        products.pin();
        if (strip == kStrips - 1) pipeline_.release(stage);
#pragma unroll
        for (int i = 0; i < Sums<kTile>::kCount; ++i) {
          const float factor = kTile.has_factors() ? factors.values[2 * strip + i / 2 % 2] : 1;
          sums[strip].values[i] = fmaf(products[i], factor, sums[strip].values[i]);
        }
      }
    }
  }

  __device__ __forceinline__ Factors<kTile> factors_of_stage() const {
    static_assert(!kTile.copies_scales());
    if constexpr (!kTile.has_factors()) return {};
    return Factors<kTile>::of_stage(pipeline_)[threadIdx.x / 4];
  }

  // The products of a stage's two block scales, for each of a thread's sums.
  class CopiedScales {
   public:
    __device__ __forceinline__ CopiedScales(const Pipeline<kTile>& pipeline, int strip) {
      if constexpr (kScaled) {
        const float* of_x = reinterpret_cast<const float*>(pipeline.scales());
        const float* of_w = of_x + kTile.x_block_scales();
#pragma unroll
        for (int i = 0; i < kOfX; ++i) {
          x_[i] = of_x[kTile.swaps_ab() ? strip * kMmaChannels + Sums<kTile>::channel() + i * 8
                                        : i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
        }
#pragma unroll
        for (int i = 0; i < kOfW; ++i) w_[i] = of_w[kTile.swaps_ab() ? i : strip];
      }
    }

    // ptxas would multiply the scales amid the wgmma instructions, which then wait for the reads.
    // Seeming to depend on a product keeps that for later.
    __device__ __forceinline__ void multiply_after(float product, bool always) {
#pragma unroll
      for (int i = 0; kScaled && i < kOfW; ++i) w_[i] = always ? w_[i] : product;
    }

    __device__ __forceinline__ float operator[](int sum) const {
      if constexpr (!kScaled) return 1;
      return kTile.swaps_ab() ? x_[sum / 2 % 2] * w_[sum / 32] : x_[sum / 4 * 2 + sum % 2] * w_[0];
    }

   private:
    static constexpr bool kScaled = kTile.copies_scales();
    static constexpr int kOfX = kTile.swaps_ab() ? 2 : kTile.tokens / 4;
    static constexpr int kOfW = kTile.swaps_ab() ? kTile.w_block_scales() : 1;
    float x_[kOfX], w_[kOfW];
  };

  const GemmArguments& a_;
  Pipeline<kTile> pipeline_;
  const int steps_, first_strip_;
};

}  // namespace oprack
