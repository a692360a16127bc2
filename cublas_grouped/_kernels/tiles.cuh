// How each form of product is cut into tiles.
//
// A form says how many tiles a segment of the ragged axis has, and which each of them is. An output
// matrix is cut into nearly equal parts of at most kTileRows rows, and each part into column tiles.
#pragma once
#include "groups.cuh"

#ifndef HALVES
#define HALVES 0
#endif
[[maybe_unused]] constexpr bool kHasHalves = HALVES;  // a tile has columns of both halves of b

struct alignas(16) Tile {
  int group;  // negative for rows that belong to no group; in a list, the pair
  u32 row;
  u32 rows;  // 0 once there is no tile left
  u32 column;
  union {
    u32 k_start;
    u32 half;  // of the columns, in RaggedHalves
  };
  u32 k_length;
  int partial;  // the slot for its sums if they are one split of several, and otherwise -1
  u32 columns : 16;
  u32 owns_weights : 1;  // no other tile reads its part of b
  u32 layout : 2;        // in a list, which Layout its pair has
};

// Which operands have k as their contiguous axis.
template <u32 kLayout>
struct Layout {
  static constexpr bool kAKMajor = kLayout & 1, kBKMajor = kLayout & 2;
};

// Calls `body` with the Layout numbered `layout`, whose bit has to be set in kLayouts.
template <u32 kLayouts, u32 kFirst = 0, class Body>
__device__ void with_layout(u32 layout, Body body) {
  constexpr bool kIsLast = kLayouts >> kFirst == 1;
  if constexpr (kLayouts >> kFirst & 1) {
    if (kIsLast || layout == kFirst) return body(Layout<kFirst>{});
  }
  if constexpr (!kIsLast) with_layout<kLayouts, kFirst + 1>(layout, body);
}

// Mirrored in structs.py.
struct Tiling {
  u32 tile_columns;
  u32 column_tiles;
  u32 row_step;            // parts start at multiples of this
  u32 split_length;        // a ragged k that is longer is split; a multiple of KSplits::kStep
  u32 rows, columns, k;    // of one group's product; the ragged one is not used
  u32 heavy_length;        // segments that are longer go in the heavy queue
  u32 heavy_workers;       // how many workers start on that queue
  u32 early_bytes;         // of b, which are fetched before the sizes say which are needed
  u32 has_block_for_each;  // tile that there might be: see `own_tile` in portable_gemm.cu
  u32 has_settled_sizes;   // they were complete before the grid ahead let this one start
};

template <u32 kTileRows>
struct MatrixTiles {
  static constexpr u32 kBandParts = 8;  // the tiles in flight form a square, and share L2

  __device__ static u32 count(const Tiling& tiling, u32 rows) {
    return ceil_div(rows, kTileRows) * tiling.column_tiles;
  }

  // Band by band, then column by column, then part by part.
  __device__ static Tile at(const Tiling& tiling, int group, u32 rows, u32 index) {
    const u32 parts = ceil_div(rows, kTileRows);
    const u32 part_rows = ceil_div(rows, parts) + tiling.row_step - 1 & -tiling.row_step;
    const u32 band_parts = ceil_div(parts, ceil_div(parts, kBandParts));

    const u32 band_start = index / (band_parts * tiling.column_tiles) * band_parts;
    const u32 in_band = index - band_start * tiling.column_tiles;
    const u32 parts_here = min(band_parts, parts - band_start);
    const u32 row = (band_start + in_band % parts_here) * part_rows;
    const u32 column = in_band / parts_here * tiling.tile_columns;
    const u32 columns = min(tiling.tile_columns, tiling.columns - column);
    return {group, row, min(part_rows, rows - row), column, 0, tiling.k, -1, columns, parts == 1};
  }
};

// Groups cut the rows of a and out.
template <u32 kTileRows>
struct RaggedRows {
  static constexpr bool kRaggedK = false, kRowsByGroup = false;

  __device__ static u32 count(const Tiling& tiling, const Segment& segment) {
    return MatrixTiles<kTileRows>::count(tiling, segment.length);
  }

  __device__ static Tile at(const Tiling& tiling, const Segment& segment, u32 index) {
    Tile tile = MatrixTiles<kTileRows>::at(tiling, segment.group, segment.length, index);
    tile.row += segment.start;
    if (segment.group < 0) tile.k_length = 0;
    return tile;
  }
};

// Likewise, but a tile has the same columns of both halves of b: those from `column / 2` on.
template <u32 kTileRows>
struct RaggedHalves : RaggedRows<kTileRows> {
  __device__ static Tile at(const Tiling& tiling, const Segment& segment, u32 index) {
    Tile tile = RaggedRows<kTileRows>::at(tiling, segment, index);
    tile.half = tiling.columns / 2;
    return tile;
  }
};

// Each group has whole matrices of its own.
template <u32 kTileRows>
struct Batch {
  static constexpr bool kRaggedK = false, kRowsByGroup = true;

  __device__ static u32 count(const Tiling& tiling, const Segment& segment) {
    return segment.group < 0 ? 0 : MatrixTiles<kTileRows>::count(tiling, tiling.rows);
  }

  __device__ static Tile at(const Tiling& tiling, const Segment& segment, u32 index) {
    return MatrixTiles<kTileRows>::at(tiling, segment.group, tiling.rows, index);
  }
};

// A long ragged k is cut into nearly equal splits, whose sums go to consecutive slots.
struct KSplits {
  static constexpr u32 kStep = 128;  // whole blocks of k for every kernel

  u32 count, first_slot;

  // A split group is longer than `split_length`, so two slots for each such length keep groups
  // apart.
  __device__ KSplits(const Tiling& tiling, const Segment& segment)
      : count(max(ceil_div(segment.length, tiling.split_length), 1u)),
        first_slot(segment.start / (tiling.split_length / 2)) {}

  // Leaves a tile only one of `count` splits of its k.
  __device__ static void narrow(Tile& tile, u32 split, u32 count) {
    const u32 length = round_up(ceil_div(tile.k_length, count), kStep);
    tile.k_start += split * length;
    tile.k_length = min(length, tile.k_length - split * length);
  }
};

// Groups cut k, and each has an output matrix.
template <u32 kTileRows>
struct RaggedK {
  static constexpr bool kRaggedK = true, kRowsByGroup = false;

  __device__ static u32 count(const Tiling& tiling, const Segment& segment) {
    return Batch<kTileRows>::count(tiling, segment) * KSplits(tiling, segment).count;
  }

  __device__ static Tile at(const Tiling& tiling, const Segment& segment, u32 index) {
    const KSplits splits(tiling, segment);
    const u32 tiles = Batch<kTileRows>::count(tiling, segment), split = index / tiles;
    Tile tile = Batch<kTileRows>::at(tiling, segment, index % tiles);
    tile.k_start = segment.start;
    tile.k_length = segment.length;
    KSplits::narrow(tile, split, splits.count);
    if (splits.count > 1) tile.partial = splits.first_slot + split;
    return tile;
  }
};
