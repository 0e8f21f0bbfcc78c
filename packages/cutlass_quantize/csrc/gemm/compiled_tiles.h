#pragma once

#include "gemm/tile.h"

namespace oprack {

struct TileCost {
  Tile tile;
  int nanoseconds;  // For 128 columns, on an H100.
};

// Every compiled tile: each is the quickest somewhere on the projections of Llama 8B and 70B. Of
// two that tie, the first is taken.
// clang-format off
inline constexpr TileCost kTiles[] = {
    {{Math::kFp8, 64, 16}, 170},   {{Math::kFp8, 64, 32}, 173},   {{Math::kFp8, 64, 64}, 180},
    {{Math::kFp8, 64, 96}, 210},   {{Math::kFp8, 64, 128}, 235},  {{Math::kFp8, 128, 32}, 225},
    {{Math::kFp8, 128, 64}, 235},  {{Math::kFp8, 128, 96}, 295},  {{Math::kFp8, 128, 128}, 330},
    {{Math::kFp8, 128, 160}, 425}, {{Math::kFp8, 128, 192}, 475}, {{Math::kFp8, 128, 224}, 550},
    {{Math::kFp8, 128, 256}, 610}, {{Math::kFp8, 256, 128}, 615},

    {{Math::kFp8Precise, 64, 16}, 190},   {{Math::kFp8Precise, 64, 32}, 200},
    {{Math::kFp8Precise, 64, 64}, 210},   {{Math::kFp8Precise, 128, 64}, 240},
    {{Math::kFp8Precise, 128, 128}, 368}, {{Math::kFp8Precise, 128, 192}, 485},
    {{Math::kFp8Precise, 256, 128}, 635},

    {{Math::kFp8Blocks, 64, 16}, 195},   {{Math::kFp8Blocks, 64, 32}, 200},
    {{Math::kFp8Blocks, 64, 64}, 270},   {{Math::kFp8Blocks, 64, 128}, 340},
    {{Math::kFp8Blocks, 128, 128}, 415}, {{Math::kFp8Blocks, 256, 128}, 800},

    {{Math::kInt8, 64, 16}, 170},   {{Math::kInt8, 64, 32}, 173},   {{Math::kInt8, 64, 64}, 180},
    {{Math::kInt8, 64, 128}, 235},  {{Math::kInt8, 128, 64}, 235},  {{Math::kInt8, 128, 128}, 340},
    {{Math::kInt8, 128, 192}, 470}, {{Math::kInt8, 128, 256}, 595},

    {{Math::kBf16Int4, 64, 16}, 345},    {{Math::kBf16Int4, 64, 32}, 350},
    {{Math::kBf16Int4, 64, 64}, 410},    {{Math::kBf16Int4, 128, 16}, 505},
    {{Math::kBf16Int4, 128, 128}, 795},  {{Math::kBf16Int4, 128, 192}, 1035},
    {{Math::kBf16Int4, 128, 256}, 1290},

    {{Math::kFp8Int4, 64, 32}, 345},   {{Math::kFp8Int4, 64, 64}, 350},
    {{Math::kFp8Int4, 128, 16}, 535},  {{Math::kFp8Int4, 128, 128}, 690},
    {{Math::kFp8Int4, 128, 256}, 910},
};
// clang-format on

}  // namespace oprack
