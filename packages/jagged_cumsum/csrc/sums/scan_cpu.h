#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "oprack/parallel_cpu.h"
#include "sums/scan.h"
#include "sums/sums_cpu.h"

namespace oprack {

// Writes running sums four at a time, and returns how many. That is none if it meets a negative
// value or sum, which lengths give only when they overflow.
inline int64_t running_lengths(const int32_t* input, int32_t* output, int64_t count, int32_t sum) {
  int64_t i = 0;
#ifdef __SSE2__
  __m128i carry = _mm_set1_epi32(sum), signs = carry;
#pragma GCC unroll 2
  for (; i + 4 <= count; i += 4) {
    const __m128i values = _mm_loadu_si128(reinterpret_cast<const __m128i*>(input + i));
    const __m128i pairs = _mm_add_epi32(values, _mm_slli_si128(values, 4));
    const __m128i own = _mm_add_epi32(pairs, _mm_slli_si128(pairs, 8));
    const __m128i sums = _mm_add_epi32(own, carry);
    carry = _mm_add_epi32(carry, _mm_shuffle_epi32(own, 0xff));
    signs = _mm_or_si128(signs, _mm_or_si128(values, sums));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(output + i), sums);
  }
  if (_mm_movemask_ps(_mm_castsi128_ps(signs))) return 0;
#endif
  return i;
}

// Writes `count` running sums that go on from `sum`. Returns the first that overflows, or `count`.
template <typename T>
int64_t running_sums(const T* input, T* output, int64_t count, SumOf<T> sum) {
  bool fits;
  if constexpr (std::is_integral_v<T>) {  // Until it overflows, T is exact, and quicker.
    T running = narrow<T>(sum, fits);
    int64_t i = 0;
    if constexpr (std::is_same_v<T, int32_t>) i = running_lengths(input, output, count, running);
    if (i > 0) running = output[i - 1];
#pragma GCC unroll 8
    for (; i < count; ++i) {
      if (__builtin_add_overflow(running, input[i], &running)) return i;
      output[i] = running;
    }
    return fits ? count : 0;
  } else {
    for (int64_t i = 0; i < count; ++i) output[i] = narrow<T>(sum += upconvert(input[i]), fits);
    return count;
  }
}

// Floats are cut into chunks of a fixed size, so that results do not depend on the thread count.
// Chunks take a second pass over the input, which integers make only for enough threads.
template <typename T>
void scan_cpu(const Scan& scan) {
  const int64_t rows = scan.input.rows, count = scan.output_width - !scan.inclusive;
  const int64_t threads = torch::stable::get_num_threads();
  const bool whole = std::is_integral_v<T> && (rows >= threads || count < (1 << 24) / threads);
  const int64_t chunk = whole ? count + 1 : 1 << 15;
  const int64_t chunks = std::max<int64_t>(ceil_div(count, chunk), 1);
  std::vector<SumOf<T>> carries(chunks > 1 ? rows * chunks : 0);
  parallel_each(carries.size(), chunk, [&](int64_t job) {
    if (job % chunks == 0) return;
    carries[job] = sum_cpu(scan.input.row<T>(job / chunks) + (job % chunks - 1) * chunk, chunk);
  });
  for (size_t job = 0; job < carries.size(); ++job) {
    if (job % chunks != 0) carries[job] += carries[job - 1];
  }
  std::atomic<int64_t> first_misfit = INT64_MAX;
  parallel_each(rows * chunks, std::min(chunk, count), [&](int64_t job) {
    const int64_t row = job / chunks, begin = job % chunks * chunk;
    const int64_t first = row * scan.output_width + !scan.inclusive + begin;
    T* output = static_cast<T*>(scan.output) + first;
    if (begin == 0 && !scan.inclusive) output[-1] = T{};
    const int64_t size = std::min(chunk, count - begin);
    const int64_t done =
        running_sums(scan.input.row<T>(row) + begin, output, size, chunks > 1 ? carries[job] : 0);
    for (int64_t known = first_misfit; done < size && first + done < known;) {
      if (first_misfit.compare_exchange_weak(known, first + done)) break;
    }
  });
  if (first_misfit != INT64_MAX) scan.overflow.report(first_misfit);
}

}  // namespace oprack
