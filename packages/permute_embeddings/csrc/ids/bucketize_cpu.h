#pragma once

#include <cstring>
#include <utility>

#include "ids/bucketize.h"
#include "oprack/parallel_cpu.h"
#include "sparse/offsets_cpu.h"

namespace oprack {

// Calls `body(bag, its ids, its rule)` for the bags that start among the ids of `task`.
template <typename Body>
void for_bags(const Bucketize& job, int64_t task, int64_t per_task, const Body& body) {
  const int64_t* starts = job.bag_starts.offsets;
  const auto first_bag = [&](int64_t t) {
    return last_at_most(starts, job.bags, t * per_task - 1) + 1;
  };
  const int64_t end = first_bag(task + 1);
  for (int64_t bag = first_bag(task); bag < end;) {
    const int64_t feature = job.feature_of(bag);
    const ShardRule rule = job.rules[feature];
    const int64_t* features = job.feature_starts.offsets;
    const int64_t stop =
        std::min(end, features ? features[feature + 1]
                               : (feature + 1) * static_cast<int64_t>(job.batch.value));
    for (; bag < stop; ++bag) body(bag, Range{starts[bag], starts[bag + 1]}, rule);
  }
}

// Sums the lengths and makes the rules. If this reports an error, `bucketize_cpu` must not run.
inline void prepare_bucketize_cpu(const Bucketize& shared) {
  prefix_sum_cpu(shared.bag_starts);
  prefix_sum_cpu(shared.feature_starts);
  for (int64_t i = 0; i <= shared.sharding.features; ++i) shared.prepare(i);
}

template <typename Length>
void bucketize_cpu(const Bucketize& shared) {
  const int64_t ranks = shared.sharding.ranks, per_task = std::max<int64_t>(1 << 15, 16 * ranks);
  const int64_t tasks = ceil_div(shared.count, per_task);
  Length* new_lengths = static_cast<Length*>(shared.new_lengths.data);
  parallel_ranges(ranks * shared.bags, 1, [&](int64_t begin, int64_t end) {
    std::fill(new_lengths + begin, new_lengths + end, 0);
  });
  std::vector<std::vector<int64_t>> next(tasks);  // By rank: first counts, then positions.
  parallel_tasks(tasks, per_task, [&](int64_t task) {
    const Bucketize job = shared;
    std::vector<int64_t> counts(ranks);
    for_bags(job, task, per_task, [&](int64_t bag, Range ids, const ShardRule& rule) {
      for (int64_t i = ids.begin; i < ids.end; ++i) {
        const uint32_t rank = rule(job.id(i)).rank;
        ++counts[rank];
        ++new_lengths[rank * job.bags + bag];
      }
    });
    next[task] = std::move(counts);
  });
  for (int64_t rank = 0, total = 0; rank < ranks; ++rank) {
    for (auto& counts : next) total += std::exchange(counts[rank], total);
  }
  parallel_tasks(tasks, per_task, [&](int64_t task) {
    const Bucketize job = shared;
    std::vector<int64_t> positions = next[task];
    for_bags(job, task, per_task, [&](int64_t, Range ids, const ShardRule& rule) {
      for (int64_t i = ids.begin; i < ids.end; ++i) {
        const Shard shard = rule(job.id(i));
        const int64_t to = positions[shard.rank]++, bytes = job.weight_bytes;
        job.move(i, to, shard.id, i - ids.begin);
        if (bytes == 4) {
          std::memcpy(job.new_weights + to * 4, job.weights + i * 4, 4);
        } else if (bytes > 0) {
          std::memcpy(job.new_weights + to * bytes, job.weights + i * bytes, bytes);
        }
      }
    });
  });
}

}  // namespace oprack
