// Runs plain loops with the widest vector instructions that this CPU has, chosen at run time.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

// For a function that may run only where `cpu_isa()` is above the baseline.
#define OPRACK_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace oprack {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// OPRACK_CPU_ISA, "baseline" or "avx2", lowers the choice.
inline Isa cpu_isa() {
#ifdef __x86_64__
  static const Isa isa = [] {
    const char* given = std::getenv("OPRACK_CPU_ISA");
    const std::string_view limit = given ? given : "";
    // Every CPU with these two converts fp16 as well.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (limit == "baseline" || !avx2) return Isa::kBaseline;
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return limit == "avx2" || !avx512 ? Isa::kAvx2 : Isa::kAvx512;
  }();
  return isa;
#else
  return Isa::kBaseline;
#endif
}

namespace simd_detail {

template <typename Body>
__attribute__((flatten)) void baseline(const Body& body) {
  body();
}

#ifdef __x86_64__
template <typename Body>
OPRACK_AVX2 __attribute__((flatten)) void avx2(const Body& body) {
  body();
}

template <typename Body>
__attribute__((flatten, target("avx512bw,avx512vl,fma,f16c"))) void avx512(const Body& body) {
  body();
}
#endif

}  // namespace simd_detail

// `body`, and all that it calls, is compiled once per instruction set. The compiler neither fuses
// nor reorders float arithmetic, so each gives the same bits.
template <typename Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  if (cpu_isa() == Isa::kAvx512) return simd_detail::avx512(body);
  if (cpu_isa() == Isa::kAvx2) return simd_detail::avx2(body);
#endif
  simd_detail::baseline(body);
}

// The sum of `term(column)`, in an order that suits vectors of any size.
template <typename Term>
float sum_row(int64_t width, const Term& term) {
  constexpr int kLanes = 16;
  float sums[kLanes] = {};
  int64_t c = 0;
  for (; c + kLanes <= width; c += kLanes) {
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) sums[i] += term(c + i);
  }
  for (int i = 0; i < kLanes / 2; ++i) sums[i] += sums[i + kLanes / 2];
  for (int i = 0; i < kLanes / 4; ++i) sums[i] += sums[i + kLanes / 4];
  float total = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  for (; c < width; ++c) total += term(c);
  return total;
}

}  // namespace oprack
