#include "oprack/call.h"
#include "oprack/dispatch.h"
#include "oprack/parallel.h"
#include "scan.h"

namespace oprack {
namespace {

// Rows are cut into chunks of a fixed size, so float results do not depend on the thread count.
template <typename T>
void scan_cpu(const Scan& scan) {
  constexpr int64_t kChunk = 1 << 15;
  const int64_t rows = scan.input.rows, width = scan.input.width;
  const int64_t chunks = ceil_div(scan.output_width, kChunk);
  std::vector<SumOf<T>> carries(chunks > 1 ? rows * chunks : 0);
  parallel_each(carries.size(), kChunk, [&](int64_t job) {
    if (job % chunks == 0) return;
    const T* previous = scan.input.row<T>(job / chunks) + (job % chunks - 1) * kChunk;
    SumOf<T> sum = 0;
    for (int64_t i = 0; i < kChunk; ++i) sum += widen(previous[i]);
    carries[job] = sum;
  });
  for (size_t job = 0; job < carries.size(); ++job) {
    if (job % chunks != 0) carries[job] += carries[job - 1];
  }
  parallel_each(rows * chunks, std::min(kChunk, scan.output_width), [&](int64_t job) {
    const int64_t row = job / chunks, begin = job % chunks * kChunk;
    const int64_t end = std::min(begin + kChunk, scan.output_width);
    const T* input = scan.input.row<T>(row);
    T* output = static_cast<T*>(scan.output) + row * scan.output_width;
    const bool inclusive = scan.inclusive;
    SumOf<T> sum = chunks > 1 ? carries[job] : 0;
    for (int64_t i = begin; i < end; ++i) {
      const SumOf<T> next = i < width ? sum + widen(input[i]) : sum;
      bool fits;
      output[i] = narrow<T>(inclusive ? next : sum, fits);
      if (!fits) return scan.overflow.report(row * scan.output_width + i);
      sum = next;
    }
  });
}

enum class Form { kInclusive, kExclusive, kComplete };

Tensor cumsum(const char* op, const Tensor& t_in, Form form) {
  Call call(op, t_in);
  const DType dtype = call.check_dtype(t_in, "t_in",
                                       {ScalarType::Int, ScalarType::Long, ScalarType::Float,
                                        ScalarType::Half, ScalarType::BFloat16});
  std::vector<int64_t> shape = t_in.sizes().vec();
  const Tensor source = form == Form::kComplete ? t_in : call.contiguous(t_in);
  Matrix input{source.const_data_ptr(), 1, t_in.numel(), t_in.numel()};
  if (form == Form::kComplete) {
    call.check(t_in.dim() == 1 || t_in.dim() == 2, "t_in must be 1-D or 2-D, but has shape ",
               ShapeOf{t_in});
    input = call.matrix(t_in);
    ++shape.back();
  }
  const Tensor output = call.empty(shape, t_in.scalar_type());
  if (output.numel() == 0) return output;
  const Scan scan{.input = input,
                  .output = output.mutable_data_ptr(),
                  .output_width = input.width + (form == Form::kComplete),
                  .inclusive = form == Form::kInclusive,
                  .dtype = dtype,
                  .overflow = call.errors(
                      dtype == DType::kInt32
                          ? "the sum of t_in overflows int32 at output element {0}; pass int64"
                          : "the sum of t_in overflows int64 at output element {0}")};
  call.run([&] { dispatch_number(dtype, [&]<typename T>() { scan_cpu<T>(scan); }); },
           [&](const auto& gpu) { launch_scan(gpu, scan); });
  return output;
}

Tensor complete_cumsum(const Tensor& t_in) {
  return cumsum("asynchronous_complete_cumsum", t_in, Form::kComplete);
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
  m.def("asynchronous_inclusive_cumsum(Tensor t_in) -> Tensor");
  m.def("asynchronous_exclusive_cumsum(Tensor t_in) -> Tensor");
}
OPRACK_IMPL("asynchronous_complete_cumsum", complete_cumsum)
OPRACK_IMPL("asynchronous_inclusive_cumsum", inclusive_cumsum)
OPRACK_IMPL("asynchronous_exclusive_cumsum", exclusive_cumsum)

}  // namespace oprack
