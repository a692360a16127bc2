// Rounds rows to e4m3, on their way from numbers or codes to numbers or codes.
//
// A block has 128 columns of neighbouring rows, whose scales then lie together, and a thread one
// piece of kBatch rows. Given `places`, it writes those to each of the token's slots.
// Defined by the build: SOURCE and TARGET (a real type, or u8 for codes with scales).
#include "routing.cuh"
#include "scaled_rows.cuh"

// A piece of the source. As elements, each load would be unpacked before the next one starts.
using Words = Vector<u32, kPieceColumns * sizeof(SOURCE) / 4>;

// Mirrored in structs.py.
struct Rows {
  char* data;
  i64 row_stride, column_stride;
  RowScales scales;
  u64 has_vectors;  // every piece is whole, contiguous and aligned

  __device__ Words load(u32 row, u32 column, u32 columns) const {
    const char* from = data + row * row_stride + column * column_stride;
    if (has_vectors && column < columns) return *reinterpret_cast<const Words*>(from);
    Words words = {};
#pragma unroll
    for (u32 byte = 0; byte < sizeof(Words); ++byte) {
      const u32 i = byte / sizeof(SOURCE);
      const u8 value = column + i < columns ? from[i * column_stride + byte % sizeof(SOURCE)] : 0;
      words[byte / 4] |= value << byte % 4 * 8;
    }
    return words;
  }

  template <class T>
  __device__ void store(Vector<T, kPieceColumns> piece, u32 row, u32 column, u32 columns) const {
    T* to = reinterpret_cast<T*>(data + row * row_stride) + column;
    if (has_vectors) return void(*reinterpret_cast<decltype(piece)*>(to) = piece);
#pragma unroll
    for (u32 i = 0; i < kPieceColumns; ++i) {
      if (column + i < columns) to[i] = piece[i];
    }
  }
};

template <class To, class From>
__device__ Vector<To, kPieceColumns> cast(Vector<From, kPieceColumns> from) {
  Vector<To, kPieceColumns> to;
#pragma unroll
  for (u32 i = 0; i < kPieceColumns; ++i) to[i] = To(float(from[i]));
  return to;
}

template <class T>
__device__ ScaledPiece scaled(Words words, const RowScales& scales, u32 row, u32 block) {
  Vector<T, kPieceColumns> given;
  memcpy(&given, &words, sizeof(words));
  if constexpr (kSame<T, u8>) {
    return {given, *scales.at(row, block)};
  } else {
    return ScaledPiece::of(cast<float>(given));
  }
}

// Calls `store` with the place of each of `count` slots. The places are loaded in batches, since no
// load may pass a store. __ldg could, but is only for what nothing writes during the whole kernel,
// and the sort that writes these may still be running when this grid starts.
template <class Store>
__device__ void each_place(const u32* places, u32 first, u32 count, Store store) {
  constexpr u32 kBatch = 4;
#pragma unroll 1
  for (u32 done = 0; done < count; done += kBatch) {
    u32 batch[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const u32 slot = first + min(done + i, count - 1);
      batch[i] = places ? places[slot] : slot;
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (done + i < count) store(batch[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    convert_rows(const Rows source, const Rows target, const u32* places, u32 top_k, u32 rows,
                 u32 columns) {
  constexpr u32 kBatch = 2, kStep = kThreads / kPiecesInBlock;  // loads in flight, and rows
  begin_pass();
  const u32 blocks = ceil_div(columns, kScaledColumns), block = blockIdx.x % blocks;
  const u32 first = blockIdx.x / blocks * kBatch * kStep + threadIdx.x / kPiecesInBlock;
  const u32 column = block * kScaledColumns + threadIdx.x % kPiecesInBlock * kPieceColumns;

  Words given[kBatch];
#pragma unroll
  for (u32 i = 0; i < kBatch; ++i) {
    given[i] = source.load(min(first + i * kStep, rows - 1), column, columns);
  }
#pragma unroll
  for (u32 i = 0; i < kBatch; ++i) {
    const u32 row = first + i * kStep;
    const ScaledPiece piece = scaled<SOURCE>(given[i], source.scales, min(row, rows - 1), block);
    if (row >= rows || column >= columns) continue;
    each_place(places, row * top_k, top_k, [&](u32 place) {
      if constexpr (kSame<TARGET, u8>) {
        target.store(piece.codes, place, column, columns);
        if (threadIdx.x % kPiecesInBlock == 0) *target.scales.at(place, block) = piece.scale;
      } else {
        target.store(cast<TARGET>(ScaledPiece(piece).values()), place, column, columns);
      }
    });
  }
}
