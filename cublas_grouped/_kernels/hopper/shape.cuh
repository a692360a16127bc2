// The shapes of a block. Defined by the build: TILE_ROWS. Mirrored in hopper/ragged.py.
//
// A tall tile's sums take most of a multiprocessor's registers. With short tiles, two blocks share
// one, which doubles the warps that can decode weights. A scaled tile is multiplied in FP8, where a
// consumer stops after each stage to add up, and so has a third to keep the tensor cores busy.
//
// The two blocks of a cluster divide a tile's columns, and share its rows. Wide blocks divide the
// rows instead, so that each row is gathered once. A warpgroup's sums then have two parts, each of
// 64 columns and half as many rows.
#pragma once
#include "tiles.cuh"
#include "tokens.cuh"

constexpr u32 kTileRows = TILE_ROWS;
constexpr bool kIsShort = kTileRows == 96, kIsScaled = kTileRows == 192;
static_assert(kIsShort || kIsScaled || kTileRows == 256);

constexpr bool kIsWide = kGathered == Gathered::a;
constexpr u32 kParts = kIsWide ? 2 : 1, kPartRows = kTileRows / kParts;

constexpr u32 kConsumers = kIsScaled ? 3 : 2;  // warpgroups in a block
constexpr u32 kThreads = 128 * (1 + kConsumers), kBlocksEach = kIsShort ? 2 : 1;
constexpr u32 kProducerRegisters = 40, kConsumerRegisters = kIsShort ? 96 : kIsScaled ? 152 : 232;
constexpr u32 kSharedBytes = (228 / kBlocksEach - 1) * 1024;
constexpr u32 kStagingBytes = (kIsScaled ? 10 : 8) * 1024;  // of a consumer, for its epilogue
constexpr u32 kRingBytes = kSharedBytes - kConsumers * kStagingBytes - 3 * 1024;
