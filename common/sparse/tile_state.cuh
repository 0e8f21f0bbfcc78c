// The tile state of a decoupled look-back: how the blocks of one launch hand sums to later ones.
#pragma once

#include <cstring>

#include "oprack/launch.cuh"

namespace oprack {

// 96 bits of a sum, and the tag of the launch that posted it, moved in one 16-byte access. PTX
// makes that atomic for the type b128, and not for a vector of two words.
struct alignas(16) TileState {
  uint64_t low;
  uint64_t high_and_tag;

  template <typename Sum>
  __device__ void post(Sum sum, uint32_t tag) {
    uint64_t words[2] = {};
    std::memcpy(words, &sum, sizeof(Sum));
    asm volatile(
        "{ .reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed.gpu.global.b128 [%0], both; }" ::
            "l"(this),
        "l"(words[0]), "l"(words[1] << 32 | tag)
        : "memory");
  }

  // Blocks start in order, so the sender is running or done.
  template <typename Sum>
  __device__ Sum await(uint32_t tag) const {
    int64_t words[2];
    do {
      asm volatile(
          "{ .reg .b128 both; ld.relaxed.gpu.global.b128 both, [%2]; mov.b128 {%0, %1}, both; }"
          : "=l"(words[0]), "=l"(words[1])
          : "l"(this)
          : "memory");
    } while (static_cast<uint32_t>(words[1]) != tag);
    words[1] >>= 32;
    Sum sum;
    std::memcpy(&sum, words, sizeof(Sum));
    return sum;
  }
};

// Tile states for one launch, none of which holds `tag` yet.
struct TileStates {
  TileState* states = nullptr;
  uint32_t tag = 0;
  bool after_zero = false;  // The previous kernel is `zero`, so inputs may be read before entering.
};

TileStates take_tile_states(const Gpu& gpu, int64_t count);

}  // namespace oprack
