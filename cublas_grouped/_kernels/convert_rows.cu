// Rounds rows to e4m3, on their way from numbers or codes to numbers or codes.
//
// A thread has one piece of one row. Given `places`, it writes that to each of the token's slots.
// Defined by the build: SOURCE and TARGET (a real type, or u8 for codes with scales).
#include "routing.cuh"
#include "scaled_rows.cuh"

// Mirrored in structs.py.
struct Rows {
  char* data;
  i64 row_stride, column_stride;
  RowScales scales;
  u64 has_vectors;  // every piece is whole, contiguous and aligned

  template <class T>
  __device__ Vector<T, kPieceColumns> load(u32 row, u32 column, u32 columns) const {
    Vector<T, kPieceColumns> piece = {};
    const char* from = data + row * row_stride + column * column_stride;
    if (has_vectors && column < columns) return *reinterpret_cast<const decltype(piece)*>(from);
#pragma unroll
    for (u32 i = 0; i < kPieceColumns; ++i, from += column_stride) {
      if (column + i < columns) memcpy(&piece[i], from, sizeof(T));
    }
    return piece;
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

extern "C" __global__ void __launch_bounds__(kThreads)
    convert_rows(const Rows source, const Rows target, const u32* places, u32 top_k, u32 rows,
                 u32 columns) {
  const u64 thread = begin_pass(), number = thread / kPiecesInBlock;
  const u32 blocks = ceil_div(columns, kScaledColumns), block = number % blocks;
  const u32 row = min(number / blocks, u64(rows - 1));
  const u32 column = block * kScaledColumns + thread % kPiecesInBlock * kPieceColumns;

  const ScaledPiece piece =
      kSame<SOURCE, u8>
          ? ScaledPiece{source.load<u8>(row, column, columns), *source.scales.at(row, block)}
          : ScaledPiece::of(cast<float>(source.load<SOURCE>(row, column, columns)));
  if (number / blocks >= rows || column >= columns) return;

#pragma unroll 4
  for (u32 slot = row * top_k; slot < (row + 1) * top_k; ++slot) {
    const u32 place = places ? __ldg(places + slot) : slot;
    if constexpr (kSame<TARGET, u8>) {
      target.store(piece.codes, place, column, columns);
      if (thread % kPiecesInBlock == 0) *target.scales.at(place, block) = piece.scale;
    } else {
      target.store(cast<TARGET>(ScaledPiece(piece).values()), place, column, columns);
    }
  }
}
