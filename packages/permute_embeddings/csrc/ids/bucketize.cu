#include "ids/bucketize.h"

#include "oprack/vector.cuh"
#include "sparse/offsets.cuh"
#include "sparse/tile_map.cuh"

namespace oprack {
namespace {

constexpr int kPerThread = 8;
constexpr int kTile = kPerThread * kBlockThreads;
constexpr int kWindow = kBlockThreads;  // Ranks that are counted at once, one to a thread.
constexpr uint32_t kNoRank = UINT32_MAX;

struct Bag {
  int64_t number;  // One past the last, where the lengths end too soon.
  const ShardRule* rule;
};

// What the first pass leaves for the second.
struct Tally {
  uint16_t* counts;  // [ranks, tiles]
  int64_t* starts;   // Their running sum.
  uint16_t* places;  // For each id, its tile's earlier ids of the same rank.
  Range* bags;       // Of each tile.
};

struct Prepare {
  Bucketize job;
  __device__ void operator()(int64_t i) const { job.prepare(i); }
};

struct RankCounts {
  const uint16_t* counts;
  __device__ int64_t load(int64_t i) const { return counts[i]; }
  __device__ int64_t accept(int64_t, int64_t count) const { return count; }
};

// Copies one id's weights; `from` < 0 zeroes them.
template <int kBytes>
__device__ __forceinline__ void move_weight(const Bucketize& job, int64_t from, int64_t to) {
  const auto* source = reinterpret_cast<const Bits<kBytes>*>(job.weights + from * job.weight_bytes);
  auto* target = reinterpret_cast<Bits<kBytes>*>(job.new_weights + to * job.weight_bytes);
#pragma unroll 1
  for (int64_t i = 0; i < job.weight_bytes / kBytes; ++i)
    target[i] = from < 0 ? Bits<kBytes>{} : source[i];
}

__device__ __noinline__ void move_any_weight(const Bucketize& job, int64_t from, int64_t to) {
  if (job.weight_access >= 4) return move_weight<4>(job, from, to);
  job.weight_access == 2 ? move_weight<2>(job, from, to) : move_weight<1>(job, from, to);
}

// The lanes that are `counted` and have this lane's value, which has `bits` bits.
__device__ __forceinline__ uint32_t peers_of(uint32_t value, bool counted, int bits) {
  uint32_t peers = __ballot_sync(~0u, counted);
#pragma unroll
  for (int bit = 0; 1 << bit < kWindow; ++bit) {
    if (bit == bits) break;
    const bool set = value >> bit & 1;
    peers &= __ballot_sync(~0u, set) ^ (set ? 0 : ~0u);
  }
  return peers;
}

// A warp takes adjacent ids, a row of 32 at a time.
__device__ __forceinline__ int place_of(int k) {
  return (threadIdx.x / kWarp * kPerThread + k) * kWarp + threadIdx.x % kWarp;
}

__device__ __forceinline__ void load_ids(const Bucketize& job, const UnitTile& tile,
                                         uint64_t (&ids)[kPerThread]) {
  with_pointer(job.ids, [&]<typename Index>(const Index* all) {
    const auto* mine = reinterpret_cast<const std::make_unsigned_t<Index>*>(all) + tile.first;
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) ids[k] = mine[min(place_of(k), tile.units - 1)];
  });
}

__device__ __forceinline__ void add_length(const Bucketize& job, int64_t rank, int64_t bag,
                                           int count) {
  const int64_t at = rank * job.bags + bag;
  if (job.new_lengths.wide) {
    atomicAdd(static_cast<unsigned long long*>(job.new_lengths.data) + at, count);
  } else {
    atomicAdd(static_cast<int*>(job.new_lengths.data) + at, count);
  }
}

// Fills the tally, but for its `starts`, and the new lengths.
__global__ void __launch_bounds__(kBlockThreads, 4)
    count_kernel(const __grid_constant__ Bucketize job, Tally tally) {
  __shared__ TileMap<Bag, kTile> map;
  __shared__ uint16_t warp_counts[kBlockWarps][kWindow];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const UnitTile tile = UnitTile::numbered(blockIdx.x, kTile, job.count, Divisor(1));
  const uint32_t ranks = job.sharding.ranks;
  enter_kernel();
  uint64_t ids[kPerThread];
  load_ids(job, tile, ids);
  // The offsets start at 0 and never fall, so every place gets a note.
  map.build(job.bag_starts.offsets, job.bags, tile.rows, [&](int64_t bag, Range own) {
    map.mark(tile.place_of(own.begin),
             {bag, bag < job.bags ? job.rules + job.feature_of(bag) : nullptr});
  });
  const Range bags{map.note_at(0).number, map.note_at(map.head_of(tile.units - 1)).number + 1};
  if (threadIdx.x == 0) tally.bags[blockIdx.x] = bags;

  uint32_t rank[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const ShardRule* rule = map.note_at(map.head_of(place_of(k))).rule;
    rank[k] = place_of(k) < tile.units && rule != nullptr ? (*rule)(ids[k]).rank : kNoRank;
  }

  const uint32_t lower_lanes = (1u << lane) - 1;
  const int bits = kWarp - __clz(min(ranks, kWindow) - 1);
  for (uint32_t window = 0; window < ranks; window += kWindow) {
    for (int i = lane; i < min(ranks - window, kWindow); i += kWarp) warp_counts[warp][i] = 0;
    __syncwarp();
    int in_warp[kPerThread];  // The warp's earlier ids of the same rank.
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      const uint32_t slot = rank[k] - window;
      const bool counted = slot < kWindow;
      const uint32_t peers = peers_of(slot, counted, bits);
      in_warp[k] = warp_counts[warp][counted ? slot : 0] + __popc(peers & lower_lanes);
      __syncwarp();
      if (counted && peers >> lane == 1) warp_counts[warp][slot] = in_warp[k] + 1;
      __syncwarp();
      // The tiles of one long bag would crowd its few lengths, so they add once, below.
      if (bags.size() == 1) continue;
      // The last lane of each rank in each bag counts for all of them.
      const int head = map.head_of(place_of(k)), earlier_in_bag = min(place_of(k) - head, lane);
      const uint32_t bag_goes_on = __ballot_sync(~0u, head != place_of(k)) >> lane >> 1;
      if (counted && (peers >> lane >> 1 & bag_goes_on & ~(bag_goes_on + 1)) == 0) {
        add_length(job, rank[k], map.note_at(head).number,
                   __popc((peers & lower_lanes) >> (lane - earlier_in_bag)) + 1);
      }
    }
    __syncthreads();

    if (const int64_t mine = window + threadIdx.x; mine < ranks) {
      int total = 0;
#pragma unroll
      for (int w = 0; w < kBlockWarps; ++w) {
        const int count = warp_counts[w][threadIdx.x];
        warp_counts[w][threadIdx.x] = total;
        total += count;
      }
      tally.counts[mine * gridDim.x + blockIdx.x] = total;
      if (bags.size() == 1 && total > 0) add_length(job, mine, bags.begin, total);
    }
    __syncthreads();
    uint16_t* places = tally.places + tile.first;
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      const uint32_t slot = rank[k] - window;
      if (slot < kWindow) places[place_of(k)] = warp_counts[warp][slot] + in_warp[k];
    }
    __syncwarp();
  }
}

// The general way for one id, which finds its own bag.
__device__ __noinline__ void move_any_id(const Bucketize& job, const Tally& tally, Range bags,
                                         int64_t from) {
  const int64_t* bag_starts = job.bag_starts.offsets;
  const int64_t bag =
      bags.begin + 1 + last_at_most(bag_starts + bags.begin + 1, bags.size() - 1, from);
  if (bag == job.bags) {  // The lengths end too soon, and leave these results to nobody.
    job.move(from, from, 0, 0);
    if (job.destinations.data != nullptr) job.destinations.set(from, 0);
    if (job.weights != nullptr) move_any_weight(job, -1, from);
    return;
  }
  const Shard shard = job.rules[job.feature_of(bag)](job.id(from));
  const int64_t to =
      tally.starts[int64_t{shard.rank} * gridDim.x + blockIdx.x] + tally.places[from];
  job.move(from, to, shard.id, from - bag_starts[bag]);
  if (job.weights != nullptr) move_any_weight(job, from, to);
}

// Most tiles lie within one feature, and need to know no more of their bags.
__global__ void __launch_bounds__(kBlockThreads, 4)
    move_kernel(const __grid_constant__ Bucketize job, const __grid_constant__ Tally tally) {
  __shared__ int64_t rank_starts[kWindow];
  const UnitTile tile = UnitTile::numbered(blockIdx.x, kTile, job.count, Divisor(1));
  const auto start_of = [&](int64_t rank) { return tally.starts[rank * gridDim.x + blockIdx.x]; };
  enter_kernel();
  uint64_t ids[kPerThread];
  int places[kPerThread];
  load_ids(job, tile, ids);
#pragma unroll
  for (int k = 0; k < kPerThread; ++k)
    places[k] = tally.places[tile.first + min(place_of(k), tile.units - 1)];
  const Range bags = tally.bags[blockIdx.x];
  if (threadIdx.x < job.sharding.ranks) rank_starts[threadIdx.x] = start_of(threadIdx.x);
  if (job.places_in_bag.data != nullptr || bags.end > job.bags ||
      job.feature_of(bags.begin) != job.feature_of(bags.end - 1)) {
    for (int i = threadIdx.x; i < tile.units; i += kBlockThreads)
      move_any_id(job, tally, bags, tile.first + i);
    return;
  }
  const ShardRule& rule = job.rules[job.feature_of(bags.begin)];
  uint32_t ranks[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const Shard shard = rule(ids[k]);
    ranks[k] = shard.rank;
    ids[k] = shard.id;
  }
  __syncthreads();
  int64_t targets[kPerThread];
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    targets[k] = (ranks[k] < kWindow ? rank_starts[ranks[k]] : start_of(ranks[k])) + places[k];
    if (place_of(k) < tile.units) job.move(tile.first + place_of(k), targets[k], ids[k], 0);
  }
  if (job.weights == nullptr) return;
  if (job.weight_bytes == 4 && job.weight_access == 4) {
    const auto* weights = reinterpret_cast<const int*>(job.weights) + tile.first;
    int words[kPerThread];
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) words[k] = weights[min(place_of(k), tile.units - 1)];
#pragma unroll
    for (int k = 0; k < kPerThread; ++k) {
      if (place_of(k) < tile.units) reinterpret_cast<int*>(job.new_weights)[targets[k]] = words[k];
    }
    return;
  }
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    if (place_of(k) < tile.units) move_any_weight(job, tile.first + place_of(k), targets[k]);
  }
}

}  // namespace

void launch_bucketize(const Gpu& gpu, const Bucketize& job) {
  const int64_t tiles = ceil_div(job.count, kTile), counts = job.sharding.ranks * tiles;
  Tally tally;
  tally.bags = gpu.allocate<Range>(
      tiles + ceil_div(8 * (counts + 1) + 2 * (counts + job.count), sizeof(Range)));
  tally.starts = reinterpret_cast<int64_t*>(tally.bags + tiles);
  tally.counts = reinterpret_cast<uint16_t*>(tally.starts + counts + 1);
  tally.places = tally.counts + counts;
  zero(gpu, job.new_lengths.data, job.sharding.ranks * job.bags * job.new_lengths.bytes_each());
  launch_prefix_sums(gpu, job.bag_starts, job.feature_starts);
  launch_each(gpu, job.sharding.features + 1, Prepare{job});
  if (tiles == 0) return;
  launch(gpu, count_kernel, tiles, kBlockThreads, job, tally);
  launch_prefix_sums(gpu, PrefixSum<RankCounts>{{tally.counts}, counts, tally.starts});
  launch(gpu, move_kernel, tiles, kBlockThreads, job, tally);
}

}  // namespace oprack
