

#include "ids/bucketize_cpu.h"
#include "oprack/ops/call.h"
#include "sparse/ops/selection.h"

namespace oprack {
namespace {

using Buckets = std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor>;

uint32_t checked_ranks(const Call& call, int64_t my_size) {
  call.check(my_size > 0 && my_size <= INT32_MAX, "my_size must be from 1 to 2^31 - 1, but is ",
             my_size);
  return my_size;
}

IndexView per_feature(Call& call, const OptionalTensor& tensor, const char* name,
                      int64_t features) {
  if (!tensor) return {};
  call.check(tensor->numel() == features, name, " has shape ", ShapeOf{*tensor},
             ", but block_sizes has ", features, " entries");
  return call.indices(*tensor, name);
}

Buckets bucketize(Call& call, const Sharding& sharding, const Tensor& lengths,
                  const Tensor& indices, const OptionalTensor& weights,
                  const OptionalTensor& batch_sizes, bool with_places, bool with_destinations) {
  const IndexView ids = call.indices(indices, "indices");
  call.check_rank(indices, "indices", 1);
  const int64_t count = indices.numel(), bags = lengths.numel(), features = sharding.features;
  check_weights(call, weights, count, "indices");
  call.check(ids.wide || count <= INT32_MAX || !(with_places || with_destinations),
             "the positions of ", count, " ids need int64 indices");
  call.check(features > 0 ? batch_sizes || bags % features == 0 : bags == 0, "lengths has ", bags,
             " bags, which ", features, " features cannot share equally");
  const Lengths bag_lengths{call.indices(lengths, "lengths"), count,
                            call.errors("lengths[{0}] is {1}, but indices has {2} ids")};
  const Lengths batches{
      per_feature(call, batch_sizes, "batch_size_per_feature", features), bags,
      call.errors("batch_size_per_feature[{0}] is {1}, but lengths has {2} bags")};

  const auto like = [&](bool wanted, const OptionalTensor& tensor) {
    return wanted ? OptionalTensor(call.empty_rows(count, *tensor)) : std::nullopt;
  };
  const Buckets buckets{call.empty({sharding.ranks * bags}, lengths.scalar_type()),
                        *like(true, indices), like(weights.has_value(), weights),
                        like(with_places, indices), like(with_destinations, indices)};
  const auto& [new_lengths, new_ids, new_weights, places, destinations] = buckets;
  int64_t* sums = call.scratch<int64_t>(bags + 1 + features + 1);
  const void* weight_data = weights ? call.data(*weights) : nullptr;
  const int64_t weight_bytes = weights ? row_bytes(*weights) : 0;
  const Bucketize job{
      .sharding = sharding,
      .ids = ids,
      .count = count,
      .bags = bags,
      .batch = Divisor(features > 0 ? bags / features : 0),
      .bag_starts = {bag_lengths, bags, sums},
      .feature_starts = {batches, features, batch_sizes ? sums + bags + 1 : nullptr},
      .rules = call.scratch<ShardRule>(features),
      .weights = static_cast<const char*>(weight_data),
      .weight_bytes = weight_bytes,
      .weight_access = widest_access(weight_data, weight_bytes),
      .new_lengths = index_output(new_lengths),
      .new_ids = index_output(new_ids),
      .places_in_bag = places ? index_output(*places) : IndexOutput{},
      .destinations = destinations ? index_output(*destinations) : IndexOutput{},
      .new_weights = new_weights ? static_cast<char*>(new_weights->mutable_data_ptr()) : nullptr,
      .bad_total = call.errors("lengths add up to {0}, but indices has {1} ids"),
      .bad_batch = call.errors("batch_size_per_feature adds up to {0}, but lengths has {1} bags")};
  call.run(
      [&] {
        prepare_bucketize_cpu(job);
        call.raise_errors();
        job.new_lengths.wide ? bucketize_cpu<int64_t>(job) : bucketize_cpu<int32_t>(job);
      },
      [&](const auto& gpu) { launch_bucketize(gpu, job); });
  return buckets;
}

// A table, on the call's device, of where each feature's boundaries lie.
const IndexView* boundaries_of(Call& call, const std::vector<Tensor>& tensors, int64_t features,
                               int64_t ranks) {
  call.check(std::ssize(tensors) == features, "block_bucketize_pos holds ", tensors.size(),
             " tensors, but block_sizes has ", features, " entries");
  std::vector<IndexView> views;
  for (const Tensor& tensor : tensors) {
    call.check(tensor.numel() == ranks + 1, "block_bucketize_pos[", views.size(), "] has shape ",
               ShapeOf{tensor}, ", but needs my_size + 1 = ", ranks + 1, " boundaries");
    views.push_back(call.indices(tensor, "block_bucketize_pos"));
  }
  return call.on_device(views);
}

Buckets block_bucketize(const Tensor& lengths, const Tensor& indices, bool bucketize_pos,
                        bool sequence, const Tensor& block_sizes, int64_t my_size,
                        const OptionalTensor& weights, const OptionalTensor& batch_size_per_feature,
                        int64_t /*max_B*/,
                        const std::optional<std::vector<Tensor>>& block_bucketize_pos,
                        bool keep_orig_idx, const OptionalTensor& total_num_blocks,
                        const OptionalTensor& keep_orig_idx_per_feature) {
  Call call("block_bucketize_sparse_features", indices);
  const int64_t features = block_sizes.numel();
  call.check(features <= INT32_MAX, "block_sizes is too long: ", features);
  Sharding sharding{
      .block_sizes = call.indices(block_sizes, "block_sizes"),
      .total_blocks = per_feature(call, total_num_blocks, "total_num_blocks", features),
      .keep_all_ids = keep_orig_idx,
      .padding = indices.scalar_type() == ScalarType::Int ? UINT32_MAX : UINT64_MAX,
      .features = features,
      .ranks = checked_ranks(call, my_size),
      .bad_size = call.errors("block_sizes[{0}] is {1}: negative, or a rank would hold 2^63 ids"),
      .bad_blocks =
          call.errors("total_num_blocks[{0}] is {1}, no positive multiple of my_size, {2}"),
      .bad_boundary =
          call.errors("block_bucketize_pos[{0}][{1}] is {2}, negative or out of order")};
  if (block_bucketize_pos)
    sharding.boundaries = boundaries_of(call, *block_bucketize_pos, features, my_size);
  if (const OptionalTensor& keep = keep_orig_idx_per_feature) {
    call.check_dtype(*keep, "keep_orig_idx_per_feature", {ScalarType::Bool});
    call.check(keep->numel() == features, "keep_orig_idx_per_feature has shape ", ShapeOf{*keep},
               ", but block_sizes has ", features, " entries");
    sharding.keep_ids = static_cast<const bool*>(call.data(*keep));
  }
  return bucketize(call, sharding, lengths, indices, weights, batch_size_per_feature, bucketize_pos,
                   sequence);
}

std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> cyclic_bucketize(
    const Tensor& lengths, const Tensor& indices, bool bucketize_pos, int64_t my_size,
    const OptionalTensor& weights) {
  Call call("bucketize_sparse_features", indices);
  const Sharding sharding{.features = 1, .ranks = checked_ranks(call, my_size)};
  const auto [new_lengths, new_ids, new_weights, places, unused] =
      bucketize(call, sharding, lengths, indices, weights, std::nullopt, bucketize_pos, false);
  return {new_lengths, new_ids, new_weights, places};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "block_bucketize_sparse_features(Tensor lengths, Tensor indices, bool bucketize_pos, "
      "bool sequence, Tensor block_sizes, SymInt my_size, Tensor? weights=None, "
      "Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, "
      "bool keep_orig_idx=False, Tensor? total_num_blocks=None, "
      "Tensor? keep_orig_idx_per_feature=None) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)");
  m.def(
      "bucketize_sparse_features(Tensor lengths, Tensor indices, bool bucketize_pos, "
      "SymInt my_size, Tensor? weights=None) -> (Tensor, Tensor, Tensor?, Tensor?)");
}
OPRACK_IMPL("block_bucketize_sparse_features", block_bucketize)
OPRACK_IMPL("bucketize_sparse_features", cyclic_bucketize)

}  // namespace oprack
