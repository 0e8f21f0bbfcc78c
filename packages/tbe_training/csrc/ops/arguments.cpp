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

Cache checked_cache(const Call& call, const CacheArguments& arguments) {
  const auto data = [&]<typename T>(T*& to, const Tensor& tensor, const char* name,
                                    ScalarType dtype, int64_t count) {
    call.check_dtype(tensor, name, {dtype});
    call.check(
        tensor.is_contiguous() && tensor.numel() * tensor.element_size() == count * sizeof(T), name,
        " has the wrong shape ", ShapeOf{tensor});
    to = static_cast<T*>(tensor.mutable_data_ptr());
  };
  Cache cache{.entries = arguments.directory.numel(),
              .lines = arguments.dirty.numel(),
              .stored_values = arguments.stored_weights.numel()};
  data(cache.tables, arguments.cached_tables, "cached_tables", ScalarType::Long,
       call.check_rows(arguments.cached_tables, "cached_tables"));
  data(cache.directory, arguments.directory, "directory", ScalarType::Int, cache.entries);
  data(cache.rows, arguments.line_rows, "line_rows", ScalarType::Long, cache.lines);
  data(cache.last_used, arguments.last_used, "last_used", ScalarType::Int, cache.lines);
  data(cache.dirty, arguments.dirty, "dirty", ScalarType::Byte, cache.lines);
  data(cache.counters, arguments.counters, "counters", ScalarType::Long, 1);
  const auto family = [&](const char* name, const Tensor& stored, const Tensor& cached,
                          ScalarType dtype) {
    CachedFamily found{.value_bytes = float_bytes(call.check_float(stored, name))};
    data(found.stored, stored, name, dtype, arguments.stored_weights.numel() * found.value_bytes);
    data(found.cached, cached, name, dtype, arguments.cached_weights.numel() * found.value_bytes);
    return found;
  };
  const auto state = [&](const char* name, const OptionalTensor& stored,
                         const OptionalTensor& cached) {
    return stored && cached ? family(name, *stored, *cached, ScalarType::Float) : CachedFamily{};
  };
  cache.families[0] = family("weights", arguments.stored_weights, arguments.cached_weights,
                             arguments.stored_weights.scalar_type());
  cache.families[1] = state("momentum1", arguments.stored_momentum1, arguments.cached_momentum1);
  cache.families[2] = state("momentum2", arguments.stored_momentum2, arguments.cached_momentum2);
  return cache;
}

Inputs::Inputs(Call& call, const TableArguments& table_arguments,
               const BatchArguments& batch_arguments)
    : call_(call) {
  read_tables(table_arguments);
  read_batch(batch_arguments);
}

Inputs::Inputs(Call& call, const TableArguments& table_arguments,
               const BatchArguments& batch_arguments, const CacheArguments& cache_arguments)
    : Inputs(call, table_arguments, batch_arguments) {
  cache = checked_cache(call, cache_arguments);
}

RowAccessor Inputs::accessor() const {
  if (cache) return CachedRows{rows, *cache};
  return rows;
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
  tables = {.features = checked_features(call_, features),
            .feature_count = features.size(0),
            .total_rows = layout[kTotalRows],
            .total_width = layout[kTotalWidth],
            .max_width = layout[kMaxWidth],
            .width_divisor = store.aligned() ? layout[kWidthDivisor] : 1,
            .max_rows = layout[kMaxRows]};
  rows = {.weights = store, .dtype = dtype};
  if (labels) tables.labels = checked_labels(call_, *labels, tables.feature_count);
  rising_widths.assign(layout.begin() + kNarrowerWidths, layout.end());
  rising_widths.push_back(tables.max_width);
}

void Inputs::read_batch(const BatchArguments& arguments) {
  batch = checked_batch(call_, tables, arguments.indices, arguments.offsets,
                        arguments.sample_weights, arguments.pooling_mode, arguments.bounds_mode);
  if (arguments.batch_sizes && !arguments.batch_sizes->empty()) {
    call_.check(batch.pooling != Pooling::kNone,
                "batch_size_per_feature_per_rank needs pooling_mode SUM or MEAN");
    return read_slices(*arguments.batch_sizes, arguments.widths.value_or(Numbers{}));
  }
  output_shape = fixed_output_shape(call_, tables, batch);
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
