// Converts weights between forms: plain values, the arrays of checkpoints, and our own units.
//
// A block takes a run of units of one slice. It loads each into shared memory as a code a byte, and
// stores it from there. Defined by the build: FORMAT, SOURCE and TARGET (forms below), and MOVES.
#include "rounding.cuh"
#include "strided.cuh"

using Format = FORMAT;

constexpr u32 kHalfK = kUnitK / 2, kStepK = Format::kScaleK < kHalfK ? Format::kScaleK : kHalfK;
constexpr bool kHasOneScale = Format::kScaleK == kAllK;  // for each column, in the header

// Mirrored in structs.py.
struct ConvertJob {
  u32 k, columns;
  u32 run;         // the units of one block. Quantizing needs all of a scale's in one run.
  u32 block_k;     // that a new scale covers
  u32* bad_group;  // lowered to the first group that has NaN or Inf
  u32* largest;    // null, or raised to each group's largest magnitude. A second launch uses that.
};

struct Unit {
  struct Contents {
    alignas(8) u8 codes[kUnitK][kUnitColumns + 8];
    float scales[kUnitK / kStepK][kUnitColumns];
    u8 zeros[kUnitK / kStepK][kUnitColumns];
    float factors[2][kUnitColumns];
    u32 most;
  };

  Contents& in;
  const ConvertJob& job;
  u32 group, column, k;  // where it starts

  __device__ bool has(u32 down, u32 across) const {
    return k + down < job.k && column + across < job.columns;
  }

  __device__ void require(bool is_finite) const {
    if (!is_finite) atomicMin(job.bad_group, group);
  }

  // Each thread looks after the scales of one half of a column, and one of its factors.
  __device__ static u32 scale_column() { return threadIdx.x % kUnitColumns; }
  __device__ static u32 half() { return threadIdx.x / kUnitColumns; }
  __device__ float& scale(u32 down) const { return in.scales[down / kStepK][scale_column()]; }
  __device__ u8& zero(u32 down) const { return in.zeros[down / kStepK][scale_column()]; }
  __device__ float& factor() const { return in.factors[half()][scale_column()]; }
  __device__ bool starts_scale(u32 down) const { return (k + down) % Format::kScaleK == 0; }

  // Whether the matrix has that scale, and which it is of those of its column.
  __device__ bool has_scale(u32 down) const {
    return column + scale_column() < job.columns &&
           (kHasOneScale || scale_number(down) * Format::kScaleK < job.k);
  }
  __device__ u32 scale_number(u32 down) const { return (k + down) / Format::kScaleK; }

  template <class Visit>
  __device__ static void each_scale(Visit visit) {
    for (u32 step = 0; step < kHalfK; step += kStepK) visit(half() * kHalfK + step);
  }
};

// (group, k, column)
template <class T>
struct Plain {
  Strided array;
  u32 alignment;  // of all rows, up to 16 bytes

  __device__ void load(const Unit& unit) const {
    u32* const largest = unit.job.largest ? unit.job.largest + unit.group : nullptr;
    const float of_all = largest ? __uint_as_float(*largest) : 0,
                factor = factor_of<Format>(of_all);
    const u32 across = unit.scale_column();
    unit.factor() = unit.half() ? 1 : factor;
    unit.each_scale([&](u32 first) {
      if (unit.k % unit.job.block_k == 0) {
        const float most = largest_under_scale(unit, first);
        if (largest && most > of_all) atomicMax(largest, __float_as_uint(most));
        unit.scale(first) =
            scale_of<Format>(largest && !Format::kHasFactors ? of_all : most, factor);
      }
      for (u32 down = first; down < first + kStepK; ++down) {
        const float value =
            unit.has(down, across) ? at(unit, unit.k + down, unit.column + across) : 0;
        unit.in.codes[down][across] = code_of<Format>(value / (unit.scale(first) * factor));
      }
    });
  }

  // Its columns are contiguous.
  __device__ void store(const Unit& unit) const {
    const u32 across = threadIdx.x % 8 * 8;
#pragma unroll
    for (u32 step = 0; step < kUnitK; step += kUnitThreads / 8) {
      const u32 down = step + threadIdx.x / 8;
      auto codes = reinterpret_cast<const Vector<u8, 8>&>(unit.in.codes[down][across]);
      Vector<T, 8> values;
#pragma unroll
      for (u32 i = 0; i < 8; ++i) {
        float value = value_of<Format>(codes[i]);
        if (Format::kHasZeros) value -= value_of<Format>(unit.in.zeros[step / kStepK][across + i]);
        values[i] = T(value * unit.in.scales[step / kStepK][across + i]);
      }
      T* to = reinterpret_cast<T*>(array.at(unit.group, unit.k + down, unit.column + across));
      if (alignment == 16 && unit.has(down, across + 7)) {
        *reinterpret_cast<Vector<T, 8>*>(to) = values;
        continue;
      }
#pragma unroll
      for (u32 i = 0; i < 8; ++i) {
        if (unit.has(down, across + i)) to[i] = values[i];
      }
    }
  }

 private:
  __device__ float at(const Unit& unit, u32 k, u32 column) const {
    return ::load<T>(array.at(unit.group, k, column), alignment >= sizeof(T));
  }

  __device__ float largest_under_scale(const Unit& unit, u32 down) const {
    constexpr bool kIsShared = Format::kScaleColumns > 1;
    static_assert(!kIsShared || Format::kScaleColumns == kUnitThreads);
    const u32 column = kIsShared ? unit.column / kUnitThreads * kUnitThreads + threadIdx.x
                                 : unit.column + unit.scale_column();
    const u32 first = (unit.k + down) / unit.job.block_k * unit.job.block_k;
    const u32 end = column < unit.job.columns ? min(first + unit.job.block_k, unit.job.k) : 0;
    u32 most = 0;  // as integers, NaN and Inf are the largest magnitudes
    for (u32 k = first; k < end; ++k) most = max(most, __float_as_uint(at(unit, k, column)) << 1);
    if constexpr (kIsShared) {
      if (threadIdx.x == 0) unit.in.most = 0;
      __syncthreads();
      atomicMax(&unit.in.most, most);
      __syncthreads();
      most = unit.in.most;
    }
    unit.require(isfinite(__uint_as_float(most >> 1)));
    return __uint_as_float(most >> 1);
  }
};

// The arrays of `to_packed`. Each line of `data` is a stream of codes, from the lowest bit of its
// first byte. Lines run along k, or in FP6 along the columns.
template <class Scale>
struct Checkpoint {
  static constexpr bool kAlongK = !kHasOneScale;

  Strided data;     // (group, line, 16 bytes)
  i64 byte_stride;  // within those
  Strided scales;   // (group, column, k), in blocks
  u32 bits;         // that a code takes

  __device__ void load(const Unit& unit) const {
    unit.each_scale([&](u32 down) {
      unit.scale(down) =
          unit.has_scale(down) ? float(::load<Scale>(scale_at(unit, down), false)) : 1;
      unit.require(isfinite(unit.scale(down)));
    });
    for (u32 i = threadIdx.x; i < kUnitK * kUnitColumns; i += kUnitThreads) {
      const u32 line = i / 64, place = i % 64, bit = place * bits;
      u32 code = 0;
      if (has(unit, line, place)) {
        code = byte_at(unit, line, bit / 8);
        if (bit % 8 + bits > 8) code |= byte_at(unit, line, bit / 8 + 1) << 8;
        code = code >> bit % 8 & (1 << bits) - 1;
      }
      unit.require(is_number<Format>(code));
      code_at(unit, line, place) = code;
    }
  }

  __device__ void store(const Unit& unit) const {
    const u32 column = unit.column + unit.scale_column();
    unit.each_scale([&](u32 down) {
      if (unit.has_scale(down) && unit.starts_scale(down) && column % Format::kScaleColumns == 0) {
        *reinterpret_cast<Scale*>(scale_at(unit, down)) = Scale(unit.scale(down));
      }
    });
    for (u32 i = threadIdx.x; i < 64 * 8 * bits; i += kUnitThreads) {
      const u32 line = i / (8 * bits), byte = i % (8 * bits), place = 8 * byte / bits;
      if (!has(unit, line, place)) continue;
      const u32 two = code_at(unit, line, place) | code_at(unit, line, min(place + 1, 63)) << bits;
      byte_at(unit, line, byte) = two >> 8 * byte % bits;
    }
  }

 private:
  __device__ static bool has(const Unit& unit, u32 line, u32 place) {
    return kAlongK ? unit.has(place, line) : unit.has(line, place);
  }

  __device__ static u8& code_at(const Unit& unit, u32 line, u32 place) {
    return kAlongK ? unit.in.codes[place][line] : unit.in.codes[line][place];
  }

  __device__ u8& byte_at(const Unit& unit, u32 line, u32 byte) const {
    byte += (kAlongK ? unit.k : unit.column) / 8 * bits;
    char* sixteen = data.at(unit.group, (kAlongK ? unit.column : unit.k) + line, byte / 16);
    return reinterpret_cast<u8&>(sixteen[byte % 16 * byte_stride]);
  }

  __device__ char* scale_at(const Unit& unit, u32 down) const {
    return scales.at(unit.group, (unit.column + unit.scale_column()) / Format::kScaleColumns,
                     unit.scale_number(down));
  }
};

// One matrix of another's checkpoint, with its scales already checked. See _quant/forms.py.
struct Coded {
  Strided data;         // (line, word, byte)
  const float* scales;  // (column, k), in blocks
  const u8* zeros;      // likewise
  const float* factors;
  u32 word_bytes, bits, flip, is_awq;

  __device__ void load(const Unit& unit) const {
    const u32 column = unit.column + unit.scale_column();
    const u32 each = kHasOneScale ? 1 : ceil_div(unit.job.k, Format::kScaleK);
    unit.factor() =
        Format::kHasFactors && column < unit.job.columns ? factors[2 * column + unit.half()] : 1;
    unit.each_scale([&](u32 down) {
      const u64 index = u64(column / Format::kScaleColumns) * each + unit.scale_number(down);
      unit.scale(down) = unit.has_scale(down) ? scales[index] : 1;
      unit.zero(down) = Format::kHasZeros && unit.has_scale(down) ? zeros[index] : 0;
    });
    for (u32 i = threadIdx.x; i < kUnitK * kUnitColumns; i += kUnitThreads) {
      const u32 down = is_awq ? i / 64 : i % 64, across = is_awq ? i % 64 : i / 64;
      const u32 code = unit.has(down, across) ? code_at(unit.k + down, unit.column + across) : 0;
      unit.require(is_number<Format>(code));
      unit.in.codes[down][across] = code;
    }
  }

 private:
  __device__ u32 code_at(u32 k, u32 column) const {
    const u32 place = is_awq ? column / 8 * 8 + column % 8 / 2 + column % 2 * 4 : k;
    const u32 byte = bits == 4 ? place / 2 : place, shift = bits == 4 ? place % 2 * 4 : 0;
    const u8 stored = *data.at(is_awq ? k : column, byte / word_bytes, byte % word_bytes);
    return (stored ^ flip) >> shift & (1 << Format::kBits) - 1;
  }
};

// MOVES has a MOVE(code, word, shift, mask) for each run of a code's bits in a thread's words.
struct Repacked : QuantizedWeights<Format> {
  __device__ void load(const Unit& unit) const {
    u32 words[Format::kBits], codes[2 * kPairs] = {};
    each_vector(unit, words, [](auto& stored, auto& held) { held = stored; });
#define MOVE(code, word, shift, mask) codes[code] |= turned(words[word], -(shift)) & mask;
    MOVES
#undef MOVE
    each_code(unit, codes, [](u8& shared, u32& held) { shared = held; });
    unit.each_scale([&](u32 down) { load_scale(unit, down); });
  }

  __device__ void store(const Unit& unit) const {
    u32 words[Format::kBits] = {}, codes[2 * kPairs];
    each_code(unit, codes, [](u8& shared, u32& held) { held = shared; });
#define MOVE(code, word, shift, mask) words[word] |= turned(codes[code] & mask, shift);
    MOVES
#undef MOVE
    each_vector(unit, words, [](auto& stored, auto& held) { stored = held; });
    unit.each_scale([&](u32 down) { store_scale(unit, down); });
    if (Format::kHasFactors && unit.k == 0) {
      factors(unit.group, unit.column + unit.scale_column())[unit.half()] = unit.factor();
    }
  }

 private:
  __device__ static u32 turned(u32 bits, int left) {
    return left < 0 ? bits >> -left : bits << left;
  }

  __device__ Format::Scale& scale_at(const Unit& at, u32 down) const {
    char* base = scales(at.group, at.column, at.k);
    return reinterpret_cast<Format::Scale&>(base[Format::scale_offset(at.scale_column(), down)]);
  }

  template <class Stored = Format>
  __device__ u8& zero_at(const Unit& at, u32 down) const {
    return reinterpret_cast<u8*>(
        unit(at.group, at.column, at.k))[Stored::zero_offset(at.scale_column(), down)];
  }

  // Only values are made of a format with factors, so those are applied now.
  template <class Stored = Format>
  __device__ void load_scale(const Unit& unit, u32 down) const {
    const float* both = factors(unit.group, unit.column + unit.scale_column());
    const float scale = scale_at(unit, down);
    unit.scale(down) = Stored::kHasFactors ? scale * both[0] / both[1] : scale;
    if constexpr (Stored::kHasZeros) unit.zero(down) = zero_at<Stored>(unit, down);
  }

  // Each has one writer. A unit's only scale is followed by zeros, up to the next thing stored.
  template <class Stored = Format>
  __device__ void store_scale(const Unit& unit, u32 down) const {
    if constexpr (Stored::kScaleColumns > 1) {
      const bool ends_header = Stored::kHeaderStep && unit.k / kUnitK + 1 == units;
      const u32 rest = header_bytes() - (units - 1) * kBlockScaleBytes;
      if (4 * threadIdx.x >= (ends_header ? rest : kBlockScaleBytes)) return;
      (&scale_at(unit, 0))[threadIdx.x] = Format::Scale(threadIdx.x ? 0 : unit.scale(0));
    } else if (unit.starts_scale(down)) {
      scale_at(unit, down) = Format::Scale(unit.scale(down));
      if constexpr (Stored::kHasZeros) zero_at<Stored>(unit, down) = unit.zero(down);
    }
  }

  template <class Visit, class Stored = Format>
  __device__ void each_vector(const Unit& at, u32* words, Visit visit) const {
    char* codes = unit(at.group, at.column, at.k);
    if constexpr (Stored::kIsKMajor) {
#pragma unroll
      for (u32 pair = 0; pair < kPairs; ++pair) {
        visit(reinterpret_cast<u16&>(codes[Stored::pair_offset(threadIdx.x, pair)]),
              reinterpret_cast<u16*>(words)[pair]);
      }
    } else {
      using Words = Format::Words;
#pragma unroll
      for (u32 word = 0; word < Format::kBits; word += Format::kVectorWords) {
        visit(reinterpret_cast<Words&>(codes[Format::word_offset(threadIdx.x, word)]),
              reinterpret_cast<Words&>(words[word]));
      }
    }
  }

  template <class Visit>
  __device__ static void each_code(const Unit& unit, u32* codes, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < 2 * kPairs; ++i) {
      const u32 down = pair_k(threadIdx.x, i / 2) + i % 2;
      visit(unit.in.codes[down][pair_column(threadIdx.x, i / 2)], codes[i]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kUnitThreads)
    convert(const SOURCE source, const TARGET target, const __grid_constant__ ConvertJob job) {
  __shared__ Unit::Contents contents;
  const u32 slices = ceil_div(job.columns, kUnitColumns), units = max(ceil_div(job.k, kUnitK), 1);
  const u32 runs = ceil_div(units, job.run), slice = blockIdx.x / runs;
  const u32 first = blockIdx.x % runs * job.run;
  for (u32 index = first; index < min(first + job.run, units); ++index) {
    const Unit unit{contents, job, slice / slices, slice % slices * kUnitColumns, index * kUnitK};
    source.load(unit);
    __syncthreads();
    target.store(unit);
    __syncthreads();
  }
}
