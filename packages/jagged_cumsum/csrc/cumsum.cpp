#include "oprack/call.h"
#include "oprack/dispatch.h"
#include "oprack/parallel.h"
#include "scan.h"
#include "sums_cpu.h"

namespace oprack {
namespace {

// Writes `count` running sums that go on from `sum`. Returns the first that overflows, or `count`.
template <typename T>
int64_t running_sums(const T* input, T* output, int64_t count, SumOf<T> sum) {
  bool fits;
  if constexpr (std::is_integral_v<T>) {  // Until it overflows, T is exact, and quicker.
    T running = narrow<T>(sum, fits);
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) {
      if (__builtin_add_overflow(running, input[i], &running)) return i;
      output[i] = running;
    }
    return fits ? count : 0;
  } else {
    for (int64_t i = 0; i < count; ++i) output[i] = narrow<T>(sum += widen(input[i]), fits);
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

enum class Form { kInclusive, kExclusive, kComplete, kBatched };

Tensor cumsum(const char* op, const Tensor& t_in, Form form) {
  Call call(op, t_in);
  const bool batched = form == Form::kBatched, complete = batched || form == Form::kComplete;
  const DType dtype = check_summable(call, t_in, batched ? "values" : "t_in");
  if (batched) call.check_rank(t_in, "values", 2);
  call.check(!complete || t_in.dim() == 1 || t_in.dim() == 2,
             "t_in must be 1-D or 2-D, but has shape ", ShapeOf{t_in});
  std::vector<int64_t> shape = t_in.sizes().vec();
  if (complete) ++shape.back();
  const Matrix input = complete ? call.matrix(t_in) : Matrix{call.data(t_in), 1, t_in.numel()};
  const Tensor output = call.empty(shape, t_in.scalar_type());
  if (output.numel() == 0) return output;
  constexpr const char* kOverflows[2][2] = {
      {"the sum of t_in overflows int64 at output element {0}",
       "the sum of t_in overflows int32 at output element {0}; pass int64"},
      {"the sum of values overflows int64 at output element {0}",
       "the sum of values overflows int32 at output element {0}; pass int64"}};
  const Scan scan{.input = input,
                  .output = output.mutable_data_ptr(),
                  .output_width = input.width + complete,
                  .inclusive = form == Form::kInclusive,
                  .dtype = dtype,
                  .overflow = call.errors(kOverflows[batched][dtype == DType::kInt32])};
  call.run([&] { dispatch_number(dtype, [&]<typename T>() { scan_cpu<T>(scan); }); },
           [&](const auto& gpu) { launch_scan(gpu, scan); });
  return output;
}

Tensor complete_cumsum(const Tensor& t_in) {
  return cumsum("asynchronous_complete_cumsum", t_in, Form::kComplete);
}
Tensor batched_cumsum(const Tensor& values) {
  return cumsum("asynchronous_batched_complete_cumsum", values, Form::kBatched);
}
Tensor inclusive_cumsum(const Tensor& t_in) {
  return cumsum("asynchronous_inclusive_cumsum", t_in, Form::kInclusive);
}
Tensor exclusive_cumsum(const Tensor& t_in) {
  return cumsum("asynchronous_exclusive_cumsum", t_in, Form::kExclusive);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def("asynchronous_complete_cumsum(Tensor t_in) -> Tensor");
  m.def("asynchronous_batched_complete_cumsum(Tensor values) -> Tensor");
  m.def("asynchronous_inclusive_cumsum(Tensor t_in) -> Tensor");
  m.def("asynchronous_exclusive_cumsum(Tensor t_in) -> Tensor");
}
OPRACK_IMPL("asynchronous_complete_cumsum", complete_cumsum)
OPRACK_IMPL("asynchronous_batched_complete_cumsum", batched_cumsum)
OPRACK_IMPL("asynchronous_inclusive_cumsum", inclusive_cumsum)
OPRACK_IMPL("asynchronous_exclusive_cumsum", exclusive_cumsum)

}  // namespace oprack
