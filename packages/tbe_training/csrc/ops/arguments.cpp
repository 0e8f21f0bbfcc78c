#include "ops/arguments.h"

namespace oprack {
namespace {

// The positions in the `layout` argument, which is a `Summary` of _layout.py.
enum Layout {
  kTotalWeights,
  kTotalRows,
  kTotalWidth,
  kMaxWidth,
  kWidthDivisor,
  kMaxRows,
  kNarrowerWidths
};

}  // namespace

Store checked_store(const Call& call, const char* name, const Tensor& on_device,
                    const OptionalTensor& managed, ScalarType dtype, int64_t count) {
  call.check_dtype(on_device, name, {dtype});
  if (managed) call.check_dtype(*managed, name, {dtype});
  const int64_t given = on_device.numel() + (managed ? managed->numel() : 0);
  call.check(on_device.is_contiguous() && (!managed || managed->is_contiguous()) && given == count,
             name, " must be ", count, " contiguous values, but the ", given, " given are not");
  const auto bytes = [](const Tensor& tensor) {
    return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  };
  return {bytes(on_device), managed ? bytes(*managed) : nullptr, on_device.numel()};
}

int64_t* checked_counter(const Call& call, const Tensor& counter, const char* name) {
  call.check_dtype(counter, name, {ScalarType::Long});
  call.check_one_element(counter, name);
  return counter.mutable_data_ptr<int64_t>();
}

Inputs::Inputs(Call& call, const TableArguments& table_arguments,
               const BatchArguments& batch_arguments)
    : call_(call) {
  read_tables(table_arguments);
  read_batch(batch_arguments);
}

void Inputs::read_tables(const TableArguments& arguments) {
  const Tensor &weights = arguments.weights, &features = arguments.features;
  const OptionalTensor &managed = arguments.managed_weights, &labels = arguments.labels;
  const Numbers& layout = arguments.layout;
  call_.check(layout.size() >= kNarrowerWidths, "layout must hold at least ", int{kNarrowerWidths},
              " numbers");
  const DType dtype = call_.check_float(weights, "weights");
  total_weights = layout[kTotalWeights];
  const Store store =
      checked_store(call_, "weights", weights, managed, weights.scalar_type(), total_weights);
  call_.check_dtype(features, "features", {ScalarType::Long});
  call_.check(features.is_contiguous() && features.dim() == 2 && features.size(0) > 0 &&
                  features.size(1) * sizeof(int64_t) == sizeof(Feature),
              "features has the wrong shape ", ShapeOf{features});
  tables = {.features = static_cast<const Feature*>(features.const_data_ptr()),
            .feature_count = features.size(0),
            .total_rows = layout[kTotalRows],
            .total_width = layout[kTotalWidth],
            .max_width = layout[kMaxWidth],
            .width_divisor = store.aligned() ? layout[kWidthDivisor] : 1,
            .max_rows = layout[kMaxRows]};
  rows = {.weights = store, .dtype = dtype};
  if (labels) {
    call_.check_dtype(*labels, "labels", {ScalarType::Byte});
    call_.check(labels->is_contiguous() && labels->numel() == features.size(0) * kLabelBytes,
                "labels has the wrong shape ", ShapeOf{*labels});
    tables.labels = static_cast<const char*>(labels->const_data_ptr());
  }
  rising_widths.assign(layout.begin() + kNarrowerWidths, layout.end());
  rising_widths.push_back(tables.max_width);
}

void Inputs::read_batch(const BatchArguments& arguments) {
  const Tensor &indices = arguments.indices, &offsets = arguments.offsets;
  const OptionalTensor& sample_weights = arguments.sample_weights;
  const int64_t pooling = arguments.pooling_mode, bounds = arguments.bounds_mode;
  call_.check_rank(indices, "indices", 1);
  call_.check_rank(offsets, "offsets", 1);
  call_.check(in_range(pooling, 3), "unknown pooling_mode ", pooling);
  call_.check(in_range(bounds, kNoCheck + 1), "unknown bounds_mode ", bounds);
  const int64_t bags = offsets.numel() - 1, features = tables.feature_count;
  call_.check(bags < UINT32_MAX, "offsets describes ", bags, " bags; the limit is 2^32 - 2");
  batch = {.indices = call_.indices(indices, "indices"),
           .offsets = call_.indices(offsets, "offsets"),
           .sample_weights = nullptr,
           .bags = bags,
           .lookups = indices.numel(),
           .size = bags / features,
           .slices = nullptr,
           .slice_count = static_cast<uint32_t>(features),
           .ranks = 1,
           .pooling = static_cast<Pooling>(pooling),
           .rest = bounds == kFatal     ? Rest::kLastBag
                   : bounds == kNoCheck ? Rest::kNoBag
                                        : Rest::kLastBagUnlessPadded};
  const bool pooled = batch.pooling != Pooling::kNone;
  call_.check(pooled || tables.total_width == features * tables.max_width,
              "pooling_mode NONE needs tables of one width");

  if (sample_weights) {
    call_.check(pooled, "per_sample_weights needs pooling_mode SUM or MEAN");
    call_.check_float(*sample_weights, "per_sample_weights");
    call_.check(sample_weights->sizes().equals({batch.lookups}), "per_sample_weights has shape ",
                ShapeOf{*sample_weights}, ", unlike indices, which has ", ShapeOf{indices});
    batch.sample_weights = call_.floats(*sample_weights);
  }
  if (arguments.batch_sizes && !arguments.batch_sizes->empty()) {
    call_.check(pooled, "batch_size_per_feature_per_rank needs pooling_mode SUM or MEAN");
    return read_slices(*arguments.batch_sizes, arguments.widths.value_or(Numbers{}));
  }
  call_.check(bags >= 0 && bags % features == 0, "offsets must have ", features,
              " * batch + 1 elements, but has ", offsets.numel());
  output_shape =
      pooled ? Numbers{batch.size, tables.total_width} : Numbers{batch.lookups, tables.max_width};
}

void Inputs::read_slices(const Numbers& batch_sizes, const Numbers& widths) {
  const int64_t features = tables.feature_count, ranks = batch_sizes.size() / features;
  call_.check(std::ssize(widths) == features && std::ssize(batch_sizes) == ranks * features,
              "batch_size_per_feature_per_rank must have a list for each of the ", features,
              " features");
  std::vector<Slice> slices(batch_sizes.size() + 1);
  for (size_t i = 0; i < batch_sizes.size(); ++i) {
    call_.check(in_range(batch_sizes[i], UINT32_MAX), "batch_size_per_feature_per_rank holds ",
                batch_sizes[i]);
    slices[i + 1].first_bag = slices[i].first_bag + batch_sizes[i];
  }
  call_.check(slices.back().first_bag == batch.bags, "batch_size_per_feature_per_rank adds up to ",
              slices.back().first_bag, " bags, but offsets has ", batch.bags + 1, " elements");
  int64_t written = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (int64_t feature = 0; feature < features; ++feature) {
      slices[feature * ranks + rank].first_output = written;
      written += batch_sizes[feature * ranks + rank] * widths[feature];
    }
  }
  output_shape = {written};
  batch.size = std::ranges::max(batch_sizes);
  batch.slice_count = batch_sizes.size();
  batch.ranks = ranks;
  batch.slices = call_.on_device(slices);
}

Backward Inputs::backward(const GradientArguments& gradient) {
  const Tensor &grad_output = gradient.grad_output, &hyperparameters = gradient.hyperparameters;
  const DType dtype = call_.check_float(grad_output, "grad_output");
  call_.check(grad_output.sizes().equals(output_shape), "grad_output has shape ",
              ShapeOf{grad_output}, ", unlike the output");
  Matrix grad = call_.matrix(grad_output);
  // A slice of a concatenation may start anywhere. One copy costs less than the scalar kernels.
  const bool aligned = aligned_to(4 * float_bytes(dtype), grad.data) && grad.stride % 4 == 0;
  if (tables.width_divisor % 4 == 0 && !aligned) {
    call_.copy(kept_.emplace_back(call_.empty(output_shape, grad_output.scalar_type())),
               grad_output);
    grad = call_.matrix(kept_.back());
  }

  call_.check_dtype(hyperparameters, "hyperparameters", {ScalarType::Float});
  call_.check(hyperparameters.sizes().equals({kHyperparameters}),
              "hyperparameters must have shape [", kHyperparameters, "], but has ",
              ShapeOf{hyperparameters});
  return {tables, batch,       static_cast<const char*>(grad.data),
          dtype,  grad.stride, static_cast<const Hyperparameters*>(call_.data(hyperparameters))};
}

}  // namespace oprack
