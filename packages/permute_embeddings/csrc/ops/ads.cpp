#include "ids/ads.h"
#include "sparse/ops/segment_copy.h"

namespace oprack {
namespace {

// Without its features, which each op counts in its own way.
Ads checked_ads(Call& call, const Tensor& batch_offsets, int64_t ads, bool broadcast) {
  call.check_not_negative(ads, "num_ads_in_batch");
  return {.batch_offsets = call.offsets(batch_offsets, "batch_offsets"),
          .requests = batch_offsets.numel() - 1,
          .ads = ads,
          .most_total = ads,
          .broadcast = broadcast,
          .bad_batch_offset =
              call.errors("batch_offsets[{0}] is {1}; they must rise from 0 to num_ads_in_batch")};
}

int64_t features_in(const Call& call, const char* name, int64_t entries, int64_t each) {
  call.check(each == 0 ? entries == 0 : entries % each == 0, name, " describes ", entries,
             " bags, but each feature has ", each);
  return each == 0 ? 0 : entries / each;
}

Tensor reorder_lengths(const Tensor& cat_ad_lengths, const Tensor& batch_offsets, int64_t ads,
                       bool broadcast, int64_t max_batch_size) {
  Call call("reorder_batched_ad_lengths", cat_ad_lengths);
  call.check_rank(cat_ad_lengths, "cat_ad_lengths", 1);
  AdLengths layout{checked_ads(call, batch_offsets, ads, broadcast)};
  call.check(max_batch_size <= 0 || max_batch_size >= ads, "max_batch_size is ", max_batch_size,
             ", below num_ads_in_batch");
  layout.features = features_in(call, "cat_ad_lengths", cat_ad_lengths.numel(),
                                broadcast ? layout.requests : ads);
  layout.least_total = ads;
  layout.ads = std::max(ads, max_batch_size);
  call.check(!__builtin_mul_overflow(layout.features, layout.ads, &layout.segments),
             "the result would have more than 2^63 elements");
  const Tensor output = call.empty({layout.segments}, cat_ad_lengths.scalar_type());
  copy_segments(call, output, cat_ad_lengths, output.element_size(), layout);
  return output;
}

Tensor reorder_indices(const Tensor& cat_ad_offsets, const Tensor& cat_ad_indices,
                       const Tensor& reordered_cat_ad_offsets, const Tensor& batch_offsets,
                       int64_t ads, bool broadcast, int64_t broadcast_size) {
  Call call("reorder_batched_ad_indices", cat_ad_indices);
  call.check_rank(cat_ad_indices, "cat_ad_indices", 1);
  AdBags layout{checked_ads(call, batch_offsets, ads, broadcast)};
  layout.old_offsets = call.offsets(cat_ad_offsets, "cat_ad_offsets");
  layout.new_offsets = call.offsets(reordered_cat_ad_offsets, "reordered_cat_ad_offsets");
  layout.segments = reordered_cat_ad_offsets.numel() - 1;
  layout.features = features_in(call, "reordered_cat_ad_offsets", layout.segments, ads);
  layout.old_bags = cat_ad_offsets.numel() - 1;
  layout.rows = layout.old_rows = cat_ad_indices.numel();
  if (broadcast) {
    const auto given = broadcast_size < 0 ? std::nullopt : std::optional(broadcast_size);
    layout.rows = call.given_or_read(given, "num_indices_after_broadcast", layout.new_offsets,
                                     layout.segments);
  }
  layout.bad_bag = call.errors(
      "reordered_cat_ad_offsets give bag {0} the range [{1}, {2}), which does not fit its bag in "
      "cat_ad_offsets, or the result");
  const Tensor output = call.empty({layout.rows}, cat_ad_indices.scalar_type());
  copy_segments(call, output, cat_ad_indices, output.element_size(), layout);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(oprack, m) {
  m.def(
      "reorder_batched_ad_lengths(Tensor cat_ad_lengths, Tensor batch_offsets, SymInt "
      "num_ads_in_batch, bool broadcast_lengths=False, SymInt max_batch_size=0) -> Tensor");
  m.def(
      "reorder_batched_ad_indices(Tensor cat_ad_offsets, Tensor cat_ad_indices, Tensor "
      "reordered_cat_ad_offsets, Tensor batch_offsets, SymInt num_ads_in_batch, bool "
      "broadcast_indices=False, SymInt num_indices_after_broadcast=-1) -> Tensor");
}
OPRACK_IMPL("reorder_batched_ad_lengths", reorder_lengths)
OPRACK_IMPL("reorder_batched_ad_indices", reorder_indices)

}  // namespace oprack
