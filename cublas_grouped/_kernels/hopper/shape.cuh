// The two shapes of a block. Defined by the build: TILE_ROWS. Mirrored in hopper/ragged.py.
//
// A tall tile's sums take most of a multiprocessor's registers. With short tiles, two blocks share
// one, which doubles the warps that can decode weights.
#pragma once
#include "common.cuh"

constexpr u32 kTileRows = TILE_ROWS;
constexpr bool kIsShort = kTileRows == 32;
static_assert(kIsShort || kTileRows == 256);

constexpr u32 kThreads = 384, kBlocksEach = kIsShort ? 2 : 1;
constexpr u32 kProducerRegisters = 40, kConsumerRegisters = kIsShort ? 96 : 232;
constexpr u32 kSharedBytes = (228 / kBlocksEach - 1) * 1024;
constexpr u32 kRingBytes = kSharedBytes - 19 * 1024;
