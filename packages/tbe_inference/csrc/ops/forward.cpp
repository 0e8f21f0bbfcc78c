// The module's ops. `features` and `formats`, which the module derives from its specs, are trusted.
#include "forward/forward.h"
#include "lookup/ops/lookup.h"
#include "oprack/ops/rows.h"

namespace oprack {
namespace {

constexpr const char* kModule = "IntNBitTableBatchedEmbeddingBagsCodegen";

// The positions in the `layout` argument; see `Layout.summary` in _layout.py.
enum Layout { kDeviceBytes, kManagedBytes, kRemappings, kTotalWidth, kMaxWidth, kDivisors };

template <typename T>
const T* checked_values(const Call& call, const Tensor& tensor, const char* name, ScalarType dtype,
                        int64_t count) {
  call.check_dtype(tensor, name, {dtype});
  call.check(tensor.is_contiguous() && tensor.numel() == count, name, " must be ", count,
             " contiguous values, but the ", tensor.numel(), " given are not");
  return static_cast<const T*>(tensor.const_data_ptr());
}

Tensor forward(const Tensor& weights, const Tensor& managed_weights, const Tensor& remappings,
               const Tensor& features, const Tensor& formats, const Tensor& labels,
               const std::vector<int64_t>& layout, const Tensor& indices, const Tensor& offsets,
               const OptionalTensor& sample_weights, int64_t pooling_mode, int64_t bounds_mode,
               int64_t output_dtype, const Tensor& bad_count) {
  Call call(kModule, weights);
  constexpr size_t kNumbers = kDivisors + int{kRowTypes};
  call.check(layout.size() == kNumbers, "layout must hold ", kNumbers, " numbers");
  const QuantizedRows rows{
      .device =
          checked_values<char>(call, weights, "weights", ScalarType::Byte, layout[kDeviceBytes]),
      .managed = checked_values<char>(call, managed_weights, "weights_uvm", ScalarType::Byte,
                                      layout[kManagedBytes]),
      .device_bytes = layout[kDeviceBytes],
      .formats =
          checked_values<TableFormat>(call, formats, "formats", ScalarType::Long, formats.numel()),
      .remappings = checked_values<int32_t>(call, remappings, "index_remappings_array",
                                            ScalarType::Int, layout[kRemappings])};
  Tables tables{.features = checked_features(call, features),
                .feature_count = features.size(0),
                .total_width = layout[kTotalWidth],
                .max_width = layout[kMaxWidth],
                .width_divisor = 4,
                .labels = checked_labels(call, labels, features.size(0))};

  Formats known{};
  bool aligned = aligned_to(kVectorBytes, rows.device, rows.managed);
  for (int type = 0; type < kRowTypes; ++type) aligned &= layout[kDivisors + type] % 4 == 0;
  for (int type = 0; type < kRowTypes; ++type) {
    const int64_t divisor = layout[kDivisors + type];
    known.divisors[type] = aligned || divisor == 0 ? divisor : 1;
    if (known.divisors[type] % vector_values(type) != 0) tables.width_divisor = 1;
  }

  const Batch batch =
      checked_batch(call, tables, indices, offsets, sample_weights, pooling_mode, bounds_mode);
  Lookup problem = checking_lookup(call, tables, batch, bounds_mode, bad_count);
  const Tensor output =
      call.empty(fixed_output_shape(call, tables, batch), float_of_sparse_type(call, output_dtype));
  problem.output = static_cast<char*>(output.mutable_data_ptr());
  problem.output_dtype = to_dtype(output.scalar_type());
  call.run([&] { forward_cpu(problem, rows); },
           [&](const auto& gpu) { launch_forward(gpu, problem, rows, known); });
  if (bounds_mode == kFatal) call.raise_errors();
  return output;
}

// Without a counter it changes nothing, as the compilers of exported programs need.
Tensor lookup(const Tensor& weights, const Tensor& managed_weights, const Tensor& remappings,
              const Tensor& features, const Tensor& formats, const Tensor& labels,
              const std::vector<int64_t>& layout, const Tensor& indices, const Tensor& offsets,
              const OptionalTensor& sample_weights, int64_t pooling_mode, int64_t bounds_mode,
              int64_t output_dtype) {
  const Tensor unread = CallMemory(kModule, weights).empty({1}, ScalarType::Long);
  return forward(weights, managed_weights, remappings, features, formats, labels, layout, indices,
                 offsets, sample_weights, pooling_mode, bounds_mode, output_dtype, unread);
}

Tensor quantize(const Tensor& values, int64_t bit_rate) {
  Call call(kModule, values);
  return with_bit_rate(call, bit_rate,
                       [&](auto format) { return quantize_rows(call, values, "a table", format); });
}

Tensor pinned_bytes(const Tensor& like, int64_t count) {
  Call call(kModule, like);
  return pinned_empty(call, like, {count});
}

}  // namespace

#define LOOKUP_SCHEMA                                                                            \
  "Tensor weights, Tensor managed_weights, Tensor remappings, Tensor features, Tensor formats, " \
  "Tensor labels, SymInt[] layout, Tensor indices, Tensor offsets, Tensor? sample_weights, "     \
  "int pooling_mode, int bounds_mode, int output_dtype"

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  // Saved programs hold these two: extend their schemas only with defaulted arguments.
  m.def("_int_nbit_forward(" LOOKUP_SCHEMA ", Tensor(a!) bad_count) -> Tensor");
  m.def("_int_nbit_lookup(" LOOKUP_SCHEMA ") -> Tensor");
  m.def("_int_nbit_quantize(Tensor values, int bit_rate) -> Tensor");
  m.def("_int_nbit_pinned_empty(Tensor like, int count) -> Tensor");
}
OPRACK_IMPL("_int_nbit_forward", forward)
OPRACK_IMPL("_int_nbit_lookup", lookup)
OPRACK_IMPL("_int_nbit_quantize", quantize)
OPRACK_IMPL("_int_nbit_pinned_empty", pinned_bytes)

}  // namespace oprack
