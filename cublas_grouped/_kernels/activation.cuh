// What stands between an expert's two products, as in _core/activation.py. NaN passes through it.
//
// Defined by the build: FUNCTION, GATE and LIMIT, each a member of the enum of its name, or none.
#pragma once
#include "types.cuh"

#ifdef FUNCTION
[[maybe_unused]] constexpr bool kActivates = true;
#else
[[maybe_unused]] constexpr bool kActivates = false;
#define FUNCTION identity
#define GATE none
#define LIMIT none
#endif

enum class Function { silu, gelu, gelu_tanh, relu, relu2, identity };
enum class Gate { none, halves, interleaved };
enum class Limit { none, before, after };

[[maybe_unused]] constexpr Function kFunction = Function::FUNCTION;
[[maybe_unused]] constexpr Gate kGate = Gate::GATE;
[[maybe_unused]] constexpr Limit kLimit = Limit::LIMIT;

__device__ inline float sigmoid(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

__device__ inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// Computes in the type Real.
template <class Real>
struct ActivationIn {
  // Slopes that nobody reads cost nothing.
  struct Activated {
    Real value, by_gate, by_up;
  };

  Real alpha, limit, shift;

  // Without a gate, `gate` is all of h.
  __device__ Activated operator()(Real gate, Real up) const {
    if (kGate == Gate::none) return function(gate);
    const Activated opened = function(kLimit == Limit::before ? at_most(gate) : gate);
    if (kLimit == Limit::none) {
      return {opened.value * (up + shift), opened.by_gate * (up + shift), opened.value};
    }
    const Real left = kLimit == Limit::after ? at_most(opened.value) : opened.value;
    const Real right = (up < -limit ? -limit : at_most(up)) + shift;
    const bool is_free = (kLimit == Limit::before ? gate : opened.value) <= limit;
    return {left * right, is_free ? opened.by_gate * right : 0, fabs(up) <= limit ? left : 0};
  }

 private:
  __device__ Real at_most(Real x) const { return x > limit ? limit : x; }

  __device__ Activated function(Real g) const {
    if (kFunction == Function::silu) {
      const Real s = sigmoid(alpha * g);
      return {g * s, s * (1 + alpha * g * (1 - s))};
    }
    if (kFunction == Function::gelu) {
      constexpr Real kRootHalf = 0.7071067811865476, kNormalPeak = 0.3989422804014327;
      const Real p = erfc(g * -kRootHalf) / 2;
      return {g * p, p + g * exp(g * g / -2) * kNormalPeak};
    }
    if (kFunction == Function::gelu_tanh) {
      constexpr Real kCubic = 0.044715, kSteepness = 1.5957691216057308;
      const Real s = sigmoid(kSteepness * g * (1 + kCubic * g * g));
      return {g * s, s + s * (1 - s) * g * kSteepness * (1 + 3 * kCubic * g * g)};
    }
    const Real positive = g < 0 ? 0 : g;
    if (kFunction == Function::relu) return {positive, Real(g > 0)};
    if (kFunction == Function::relu2) return {positive * positive, 2 * positive};
    return {g, 1};
  }
};

using Activation = ActivationIn<float>;  // of a product's epilogue. Mirrored in structs.py.

// The part of a row of h, or of its gradient, that belongs to kCount activated columns.
template <class T, u32 kCount>
struct GateAndUp {
  using Piece = Vector<T, kCount>;
  static constexpr u32 kPieces = kGate == Gate::none ? 1 : 2;

  Piece pieces[kPieces];

  __device__ T& gate(u32 i) { return element(0, i); }
  __device__ T& up(u32 i) { return element(kPieces - 1, i); }

  // An activated row has `width` pieces.
  __device__ void load(const Piece* h, u64 row, u32 width, u32 piece) {
#pragma unroll
    for (u32 i = 0; i < kPieces; ++i) pieces[i] = h[index(row, width, piece, i)];
  }

  __device__ void store(Piece* h, u64 row, u32 width, u32 piece) const {
#pragma unroll
    for (u32 i = 0; i < kPieces; ++i) h[index(row, width, piece, i)] = pieces[i];
  }

 private:
  __device__ T& element(u32 half, u32 i) {
    const u32 place = kGate == Gate::interleaved ? 2 * i + half : half * kCount + i;
    return pieces[place / kCount][place % kCount];
  }

  __device__ static u64 index(u64 row, u32 width, u32 piece, u32 i) {
    return row * kPieces * width + (kGate == Gate::interleaved ? 2 * piece + i : i * width + piece);
  }
};

template <class T, class Real, u32 kCount>
__device__ GateAndUp<T, kCount> rounded(GateAndUp<Real, kCount> sums) {
  GateAndUp<T, kCount> result;
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) result.gate(i) = T(sums.gate(i)), result.up(i) = T(sums.up(i));
  return result;
}

// One piece of a row, from its unrounded sums. They are also `kept` rounded, unless that is null.
template <class T, u32 kCount, class Real>
__device__ void write_activated(const ActivationIn<Real>& activation, GateAndUp<Real, kCount> sums,
                                u64 row, u32 width, u32 piece, Vector<T, kCount>* activated,
                                Vector<T, kCount>* kept) {
  Vector<T, kCount> result;
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) result[i] = T(activation(sums.gate(i), sums.up(i)).value);
  activated[row * width + piece] = result;
  if (kept) rounded<T>(sums).store(kept, row, width, piece);
}
