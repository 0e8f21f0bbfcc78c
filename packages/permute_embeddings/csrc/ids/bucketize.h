// Ids come bag by bag and leave rank by rank, then bag by bag. That is one stable partition of all
// ids by rank, however long the bags are: count each tile's ranks, sum the counts, and move.
#pragma once

#include "ids/sharding.h"
#include "sparse/offsets.h"

namespace oprack {

struct Bucketize {
  Sharding sharding;
  IndexView ids;
  int64_t count, bags;
  Divisor batch;                  // Of every feature, unless there are `feature_starts`.
  PrefixSum<Lengths> bag_starts;  // These two are summed first.
  PrefixSum<Lengths> feature_starts;
  ShardRule* rules;  // Then `prepare` makes one for each feature.
  const char* weights;
  int64_t weight_bytes;  // For each id.
  int weight_access;     // The bytes that may move at once.

  IndexOutput new_lengths, new_ids;
  IndexOutput places_in_bag, destinations;  // May be null, like the weights.
  char* new_weights;
  ErrorSink bad_total, bad_batch;  // What the lengths or batch sizes add up to, and should.

  OPRACK_HOST_DEVICE uint64_t id(int64_t i) const {
    return ids.wide ? ids[i] : static_cast<uint32_t>(ids[i]);
  }

  OPRACK_HOST_DEVICE int64_t feature_of(int64_t bag) const {
    if (feature_starts.offsets == nullptr) return batch.divide(bag).quotient;
    return last_at_most(feature_starts.offsets, sharding.features, bag);
  }

  // Called for each feature, and once more to check the totals.
  OPRACK_HOST_DEVICE void prepare(int64_t i) const {
    if (i < sharding.features) {
      rules[i] = sharding.rule(i);
      return;
    }
    if (bag_starts.offsets[bags] != count) bad_total.report(bag_starts.offsets[bags], count);
    if (feature_starts.offsets != nullptr && feature_starts.offsets[i] != bags) {
      bad_batch.report(feature_starts.offsets[i], bags);
    }
  }

  // Writes all results for the id at `from` but its weight.
  OPRACK_HOST_DEVICE void move(int64_t from, int64_t to, uint64_t new_id,
                               int64_t place_in_bag) const {
    new_ids.set(to, new_id);
    if (places_in_bag.data != nullptr) places_in_bag.set(to, place_in_bag);
    if (destinations.data != nullptr) destinations.set(from, to);
  }
};

void launch_bucketize(const Gpu& gpu, const Bucketize& job);

}  // namespace oprack
