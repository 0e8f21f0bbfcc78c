#include "oprack/arithmetic.h"
#include "oprack/codecs/fp8.cuh"
#include "oprack/launch.cuh"
#include "quantize/int8.cuh"
#include "quantize/tiles.h"
#include "quantize/tiles_plan.h"

namespace oprack {
namespace {

// Each of these is one tile, with places [0, end) of which it `holds` some.
struct Row {
  const QuantizeTiles& p;
  int64_t row, end;

  __device__ __forceinline__ Row(const QuantizeTiles& p, int64_t index)
      : p(p), row(index), end(index < p.input.rows ? p.input.width : 0) {}

  __device__ __forceinline__ bool holds(int64_t at) const { return at < end; }
  __device__ __forceinline__ int64_t offset(int64_t at, int64_t stride) const {
    return row * stride + at;
  }

  template <typename Write>
  __device__ __forceinline__ void quantize(float amax, bool leads, Write write) const {
    const float scale = fp8_scale(amax, p.limit.get(), p.format);
    if (leads) p.scales[row] = scale;
    if (amax < 1e30f) {
      // A product and one Newton step round as the division does, at a third of its cost, as long
      // as nothing overflows. The signs are arranged to keep -0.
      const float reciprocal = 1.0f / scale;
      write([=](float x) {
        const float estimate = x * reciprocal;
        return fmaf(-fmaf(estimate, scale, -x), reciprocal, estimate);
      });
    } else {
      write([=](float x) { return x / scale; });
    }
  }
};

struct Int8Row : Row {
  using Row::Row;

  template <typename Write>
  __device__ __forceinline__ void quantize(float amax, bool leads, Write write) const {
    const float scale = int8_scale(amax), reciprocal = 1 / scale;
    if (leads) p.scales[row] = scale;
    write([=](float x) { return x * reciprocal; });
  }
};

// Its rows lie a power of two of places apart, which spares a division.
struct Block {
  const QuantizeTiles& p;
  int64_t down, across, width, end;
  int shift;

  __device__ __forceinline__ Block(const QuantizeTiles& p, int64_t index)
      : Block(p, index / p.tiles_across, index % p.tiles_across) {}

  __device__ __forceinline__ Block(const QuantizeTiles& p, int64_t down, int64_t across)
      : p(p), down(down), across(across) {
    shift = 64 - __clzll(p.tile_width - 1);
    width = min(p.tile_width, p.input.width - across * p.tile_width);
    end = clamp(p.input.rows - down * p.tile_rows, 0, p.tile_rows) << shift;
  }

  __device__ __forceinline__ int64_t column(int64_t at) const {
    return at - (at >> shift << shift);
  }
  __device__ __forceinline__ bool holds(int64_t at) const { return at < end && column(at) < width; }
  __device__ __forceinline__ int64_t offset(int64_t at, int64_t stride) const {
    return (down * p.tile_rows + (at >> shift)) * stride + across * p.tile_width + column(at);
  }

  template <typename Write>
  __device__ __forceinline__ void quantize(float amax, bool leads, Write write) const {
    const float multiplier = fp8_multiplier(amax, p.limit.get());
    if (leads)
      p.scales[down * p.scale_stride_down + across * p.scale_stride_across] = 1 / multiplier;
    write([=](float x) { return x * multiplier; });
  }
};

// One thread's vectors of a tile, for HeldShare.
template <typename Tile, typename T, int kWidth>
struct TileSource {
  using Input = Vector<T, kWidth>;
  const Tile* tile;
  int first, stride;
  int64_t end;

  __device__ __forceinline__ int place(int i) const { return first + i * stride; }
  __device__ __forceinline__ int step() const { return stride; }
  __device__ __forceinline__ Input load(int64_t at) const {
    const Matrix& input = tile->p.input;
    const T* from = static_cast<const T*>(input.data) + tile->offset(at, input.stride);
    return tile->holds(at) ? Input::load(from) : Input{};
  }
  __device__ __forceinline__ static Input values(const Input& loaded) {
    if constexpr (!std::is_same_v<Tile, Int8Row>) return loaded;
    Input numbers;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      numbers[i] = fminf(loaded[i], INFINITY);  // Of NaN, the latter.
    return numbers;
  }
};

// A group of threads shares a tile.
template <typename Tile, typename T, int kWidth, int kHeld, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(1024)
    quantize_tiles_kernel(const __grid_constant__ QuantizeTiles p, int group_size) {
  enter_kernel();
  const int lane = threadIdx.x & (group_size - 1);
  const int64_t index = global_thread() >> (__ffs(group_size) - 1);
  const Tile tile(p, index);
  HeldShare<TileSource<Tile, T, kWidth>, kHeld> share;
  share.load({&tile, lane * kWidth, group_size * kWidth, tile.end});
  const float amax = largest_in_group(share.find_amax(), group_size);
  if (index >= p.tiles_down * p.tiles_across) return;

  tile.quantize(amax, lane == 0, [&](auto rescale) {
    share.each(tile.end, [&](int64_t at, const Vector<T, kWidth>& values) {
      if (!tile.holds(at)) return;
      if constexpr (std::is_same_v<Tile, Int8Row>) {
        Array<float, kWidth> x;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) x.values[i] = rescale(values[i]);
        to_int8(x).store(p.output + tile.offset(at, p.input.width));
      } else {
        quantize<kFormat>(values, rescale).store(p.output + tile.offset(at, p.input.width));
      }
    });
  });
}

// For blocks that fit into registers, where each of a thread's vectors is as far from the last.
struct BlockSteps {
  Divisor tiles_across;
  int group_size,
      pitch;          // The threads of a block, and the places of a row. Both are powers of two.
  int rows, columns;  // From one vector to the next.
};

template <typename T, int kWidth, int kHeld>
__global__ void __launch_bounds__(1024)
    quantize_held_blocks_kernel(const __grid_constant__ QuantizeTiles p, BlockSteps steps) {
  const int lane = threadIdx.x & (steps.group_size - 1);
  const auto [down, across] =
      steps.tiles_across.divide(global_thread() >> (__ffs(steps.group_size) - 1));
  const Block block(p, down, across);
  const int row = lane * kWidth >> (__ffs(steps.pitch) - 1),
            column = lane * kWidth & (steps.pitch - 1);
  const int rows = clamp(p.input.rows - block.down * p.tile_rows, 0, p.tile_rows),
            width = block.width;
  const auto holds = [&](int i) {
    return row + i * steps.rows < rows && column + i * steps.columns < width;
  };
  const int64_t top = block.down * p.tile_rows + row, left = block.across * p.tile_width + column;
  const T* from = p.input.row<T>(top) + left;
  // Reading a vector again changes no maximum, and spares a branch between the reads.
  const T* corner = rows > 0 ? from - row * p.input.stride - column : p.input.row<T>(0);
  enter_kernel();

  Vector<T, kWidth> held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i, from += steps.rows * p.input.stride + steps.columns) {
    held[i] = Vector<T, kWidth>::load(holds(i) ? from : corner);
  }
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) amax = fmaxf(amax, magnitude(held[i]));
  amax = largest_in_group(amax, steps.group_size);
  if (rows == 0) return;

  block.quantize(amax, lane == 0, [&](auto rescale) {
    uint8_t* to = p.output + top * p.input.width + left;
#pragma unroll
    for (int i = 0; i < kHeld; ++i, to += steps.rows * p.input.width + steps.columns) {
      if (holds(i)) quantize<__NV_E4M3>(held[i], rescale).store(to);
    }
  });
}

template <typename T, int kWidth>
bool try_held_blocks(const Gpu& gpu, const QuantizeTiles& p, int64_t tiles, int64_t places) {
  const QuantizePlan plan = plan_quantize(tiles, places / kWidth, gpu.sm_count);
  const int span = plan.threads_per_row * kWidth;
  if (places == 0 || places > plan.held * span) return false;
  const int pitch = places / p.tile_rows;
  if (pitch > span && p.tile_rows > 1) return false;
  const BlockSteps steps{Divisor(p.tiles_across), plan.threads_per_row, pitch, span / pitch,
                         span % pitch};
  dispatch_int<4, 8>(plan.held, [&]<int kHeld>() {
    launch(gpu, quantize_held_blocks_kernel<T, kWidth, kHeld>,
           ceil_div(tiles, plan.threads / plan.threads_per_row), plan.threads, p, steps);
  });
  return true;
}

}  // namespace

void launch_quantize_tiles(const Gpu& gpu, const QuantizeTiles& p) {
  const bool rows = p.tiling != Tiling::kBlocks;
  const int64_t tiles = p.tiles_down * p.tiles_across;
  const int64_t places = rows ? p.tile_width : p.tile_rows * std::bit_ceil<uint64_t>(p.tile_width);
  dispatch_float(p.input_dtype, [&]<typename T>() {
    const bool aligned =
        p.input.vectorizable<T>() && aligned_to(kVectorBytes, p.tile_width * sizeof(T));
    dispatch_vector<T>(aligned, [&]<int kWidth>() {
      if constexpr (kWidth > 1) {
        if (!rows && tiles > 0 && try_held_blocks<T, kWidth>(gpu, p, tiles, places)) return;
      }
      // Other blocks need more registers for their places, and so hold few vectors however many
      // they are.
      const QuantizePlan plan = plan_quantize(rows ? tiles : 1, places / kWidth, gpu.sm_count);
      dispatch_int<4, 8>(plan.held, [&]<int kHeld>() {
        const auto kernel = !rows ? quantize_tiles_kernel<Block, T, kWidth, kHeld, __NV_E4M3>
                            : p.tiling == Tiling::kInt8Rows
                                ? quantize_tiles_kernel<Int8Row, T, kWidth, kHeld, __NV_E4M3>
                            : p.format == DType::kE4M3
                                ? quantize_tiles_kernel<Row, T, kWidth, kHeld, __NV_E4M3>
                                : quantize_tiles_kernel<Row, T, kWidth, kHeld, __NV_E5M2>;
        launch(gpu, kernel, ceil_div(tiles, plan.threads / plan.threads_per_row), plan.threads, p,
               plan.threads_per_row);
      });
    });
  });
}

}  // namespace oprack
