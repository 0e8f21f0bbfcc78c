// Checks the arguments that the ops share. All that the module's caller supplies is checked. The
// `features` table and the `widths`, which the module derives from its specs, are trusted.
#pragma once

#include "backward.h"
#include "oprack/call.h"

namespace oprack {

using Numbers = std::vector<int64_t>;

inline constexpr const char* kModule = "SplitTableBatchedEmbeddingBagsCodegen";
inline constexpr const char* kDenseModule = "DenseTableBatchedEmbeddingBagsCodegen";

// The values of the Python enum.
enum BoundsMode { kFatal, kWarning, kIgnore, kNoCheck };

struct TableArguments {
  const Tensor &weights, &features;
  const Numbers& layout;
  const OptionalTensor &managed, &labels;
};

struct BatchArguments {
  const Tensor &indices, &offsets;
  int64_t pooling_mode, bounds_mode;
  const OptionalTensor& sample_weights;
  // Of a variable batch, and otherwise empty: the bags of each slice, and each feature's width.
  const Numbers &batch_sizes, &widths;
};

// `count` values, split between `near` and, if it is given, `managed`.
Store checked_store(const Call& call, const char* name, const Tensor& near,
                    const OptionalTensor& managed, ScalarType dtype, int64_t count);

int64_t* checked_counter(const Call& call, const Tensor& counter, const char* name);

// The views here last as long as this object and its call.
class Inputs {
 public:
  Inputs(Call& call, const TableArguments& table_arguments, const BatchArguments& batch_arguments);

  Backward backward(const Tensor& grad_output, const Tensor& hyperparameters);

  Tables tables;
  Batch batch;
  int64_t total_weights;
  Numbers rising_widths;  // Each width once; at least the widest.
  Numbers output_shape;

 private:
  void read_tables(const TableArguments& arguments);
  void read_batch(const BatchArguments& arguments);
  void read_slices(const Numbers& batch_sizes, const Numbers& widths);

  Call& call_;
  std::vector<Tensor> kept_;
};

}  // namespace oprack
