// An allocation and a launch that zeroes it would add half to the host time of a short scan. So
// each stream keeps tile states in static GPU memory, and each launch on it has a new tag. A CUDA
// graph cannot use those: it replays one tag, on any stream.
#include "sparse/tile_state.cuh"

#include <map>
#include <mutex>

namespace oprack {
namespace {

constexpr int kStreams = 40;  // torch has the default one, and a pool of 32 per priority.
constexpr int kPerStream = 1024;

__device__ TileState kept_states[kStreams][kPerStream];

// Null once a device has seen more streams than it has room for.
TileStates take_kept(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, std::map<unsigned long long, TileStates>> devices;
  unsigned long long id = 0;  // Unlike a stream's handle, never used again.
  check_cuda(cudaStreamGetId(stream_of(gpu), &id));

  const std::lock_guard lock(mutex);
  auto& streams = devices[gpu.device];
  if (!streams.contains(id)) {
    if (streams.size() == kStreams) return {};
    void* all = nullptr;
    check_cuda(cudaGetSymbolAddress(&all, kept_states));
    streams.emplace(id, TileStates{static_cast<TileState*>(all) + streams.size() * kPerStream});
  }
  TileStates& kept = streams[id];
  if (kept.tag == UINT32_MAX) {
    zero(gpu, kept.states, kPerStream * sizeof(TileState));
    kept.tag = 0;
  }
  ++kept.tag;
  return kept;
}

}  // namespace

TileStates take_tile_states(const Gpu& gpu, int64_t count) {
  if (count == 0) return {};
  if (count <= kPerStream && !gpu.capturing) {
    if (const TileStates kept = take_kept(gpu); kept.states != nullptr) return kept;
  }
  TileState* states = gpu.allocate<TileState>(count);
  zero(gpu, states, count * sizeof(TileState));
  return {states, 1, true};
}

}  // namespace oprack
