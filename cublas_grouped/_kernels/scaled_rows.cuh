// Rows in e4m3, with a float32 scale for each 128 columns. Mirrored in _quant/rows.py.
#pragma once
#include "rounding.cuh"

constexpr u32 kScaledColumns = 128;
constexpr u32 kPieceColumns = 8, kPiecesInBlock = kScaledColumns / kPieceColumns;

using Floats = Vector<float, kPieceColumns>;

// Mirrored in structs.py.
struct RowScales {
  char* data;
  i64 row_stride, block_stride;

  __device__ float* at(u32 row, u32 block) const {
    return reinterpret_cast<float*>(data + row * row_stride + block * block_stride);
  }
};

using E4M3Codes = Codes<4, 3>;

// As bits, among which NaN is the largest.
__device__ inline u32 magnitude(float value) { return __float_as_uint(value) & ~0u >> 1; }

// Divides as `/` does, given a normal divisor, but with three instructions for each dividend and no
// branch.
class Divisor {
 public:
  const float value;

  __device__ explicit Divisor(float value) : value(value) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse_) : "f"(value));
    inverse_ = fmaf(inverse_, fmaf(-value, inverse_, 1), inverse_);
  }

  __device__ float into(float dividend) const {
    const float guess = rounded_product(dividend, inverse_);
    return fmaf(-fmaf(guess, value, -dividend), inverse_, guess);
  }

 private:
  float inverse_;
};

// For the block whose largest magnitude is `most`.
class Rounder {
 public:
  __device__ explicit Rounder(u32 most) : scale_(scale_for(__uint_as_float(most))) {}

  __device__ float scale() const { return scale_.value; }

  __device__ u16 codes(float low, float high) const {
    low = scale_.into(low), high = scale_.into(high);
    u16 pair;
    if constexpr (__CUDA_ARCH__ >= 890) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      const auto code = [](float value) { return isnan(value) ? 0x7f : code_of<E4M3Codes>(value); };
      pair = code(high) << 8 | code(low);
    }
    return pair;
  }

 private:
  __device__ static float scale_for(float most) {
    const float wanted = Divisor(largest<E4M3Codes>()).into(most), least = power_of_two(-126);
    return most == 0 ? 1 : isfinite(most) ? fmaxf(wanted, least) : most;
  }

  const Divisor scale_;
};

// A thread's part of a block.
struct ScaledPiece {
  Vector<u8, kPieceColumns> codes;
  float scale;

  // By whole warps, in which each kPiecesInBlock lanes have one block.
  __device__ static ScaledPiece of(Floats values) {
    u32 most = 0;
#pragma unroll
    for (float value : values.values) most = max(most, magnitude(value));
#pragma unroll
    for (u32 distance = kPiecesInBlock / 2; distance > 0; distance /= 2) {
      most = max(most, __shfl_xor_sync(kAllLanes, most, distance));
    }
    const Rounder rounder(most);
    ScaledPiece piece{{}, rounder.scale()};
#pragma unroll
    for (u32 i = 0; i < kPieceColumns; i += 2) {
      reinterpret_cast<u16&>(piece.codes[i]) = rounder.codes(values[i], values[i + 1]);
    }
    return piece;
  }

  __device__ Floats values() {
    Floats values;
#pragma unroll
    for (u32 i = 0; i < kPieceColumns; ++i) {
      values[i] = is_number<E4M3Codes>(codes[i]) ? value_of<E4M3Codes>(codes[i]) * scale : nanf("");
    }
    return values;
  }
};
