// The table of a list of products. Mirrored in structs.py, and filled by list_table.py.
//
// It is kept by columns, one for each word of a `Pair`. A column that is the same for all pairs, or
// that grows evenly as the addresses in a stack do, takes no memory. So an option that a list does
// not use costs nothing, and a buffer can be moved by changing one number.
//
// Pairs that add to the same matrix form a chain. The `order` column lists the pairs, chain by
// chain, and a place in it is a link. A job is a run of links, which one worker does in turn.
#pragma once
#include "counters.cuh"
#include "product.cuh"

struct alignas(16) Pair {
  Matrices a, b;
  Output out;
  u64 rows, columns, k;
  u64 partials;  // the list's partial sums before this pair's (k_splits, rows, columns)
  u64 k_splits;  // 0 if it writes `out` itself
  u64 layout;

  // An empty sum stays zero, whatever alpha is.
  template <class Sum>
  __device__ Sum alpha() const {
    return u32(k) ? out.alpha.as<Sum>() : 0;
  }

  // The partial sums of x.T @ x are symmetric, so tiles above the diagonal are left out.
  __device__ bool is_mirrored() const {
    return k_splits > 1 && a.data == b.data && a.outer_stride == b.outer_stride &&
           a.k_stride == b.k_stride && rows == columns && out.conjugated.a == out.conjugated.b;
  }
};

constexpr u32 kPairWords = sizeof(Pair) / sizeof(i64);

// The numbers of some columns: the last words of a pair, and those that follow them.
enum : u32 {
  kRowsWord = (2 * sizeof(Matrices) + sizeof(Output)) / sizeof(i64),
  kColumnsWord,
  kKWord,
  kPartialsWord,
  kKSplitsWord,
  kLayoutWord,
  kOrder,              // by link: its pair
  kFirstLinks,         // by job, and one more
  kFirstTiles,         // by job
  kReducedFirstLinks,  // by reduction, which adds up the partial sums of one chain
  kReducedLinks,
  kReducedFirstBlocks,
  kColumns
};
static_assert(kOrder == kPairWords);

// Entry i is `first + step * i`. But if `step` is kStored plus a number, the column's entries are
// `first` plus the table's words from that number on.
struct Column {
  static constexpr i64 kStored = 1ll << 62;
  i64 first, step;

  __device__ bool is_stored() const { return step >> 32 == kStored >> 32; }
};

struct alignas(64) List {
  TileCounters* counters;
  const char* uploaded;  // the table, or null if it is small enough to be `listed`
  char* partials;
  u32 tiles, jobs, tile_columns, reductions;
  u32 team, k_lanes, link_lanes;  // see small_list.cu
  u32 maps;                       // where the tensor maps start in the table
  alignas(64) i64 firsts[kColumns];
  i64 steps[kColumns];
  alignas(64) char listed[3520];

  __device__ const char* table() const { return uploaded ? uploaded : listed; }
  __device__ Column column(u32 number) const { return {firsts[number], steps[number]}; }

  __device__ const i64* stored(Column column, u32 i) const {
    return reinterpret_cast<const i64*>(table()) + (u32(column.step) + i);
  }

  // The load is predicated by hand. Behind a branch, it would not overlap those of other columns.
  __device__ i64 entry(Column column, u32 i) const {
    i64 value = column.step * i;
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.b64 %0, [%1]; }"
        : "+l"(value)
        : "l"(stored(column, i)), "r"(u32(column.is_stored())));
    return column.first + value;
  }

  __device__ i64 entry(u32 number, u32 i) const { return entry(column(number), i); }

  // The compiler drops the loads of all fields that the caller does not use.
  __device__ Pair pair(u32 i) const {
    i64 words[kPairWords];
#pragma unroll
    for (u32 word = 0; word < kPairWords; ++word) words[word] = entry(word, i);
    Pair pair;
    memcpy(&pair, words, sizeof(Pair));
    return pair;
  }

  __device__ Pair pair_at_link(u32 link) const { return pair(entry(kOrder, link)); }

  // Finds the job that has a tile. A whole warp calls it, and each step narrows the range 32 times.
  // Every job has a tile, which bounds the range from the start.
  __device__ u32 job_of(u32 tile) const {
    u32 first = tile - min(tile, tiles - jobs), end = min(tile + 1, jobs);
    while (end - first > 1) {
      const u32 step = ceil_div(end - first, kWarp), mine = first + lane_id() * step;
      const bool has_begun = mine < end && u32(entry(kFirstTiles, mine)) <= tile;
      first += (__popc(__ballot_sync(kAllLanes, has_begun)) - 1) * step;
      end = min(first + step, end);
    }
    return first;
  }
};
static_assert(sizeof(List) == 4096, "which is the most that every GPU takes as parameters");
