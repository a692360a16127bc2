// A warp's sums, kRows x kColumns, on the tensor cores or the float32 units.
//
// Each lane has `sum(i, j)`, the element at `row(i)` and `column(j)`. `multiply` adds kStepK of k,
// `k` past the warp's corner in each panel.
#pragma once
#include "portable/panel.cuh"

// A fragment is 16 of the outer axis by kStepK, in quarters. Each operand has them in the order
// that mma takes.
template <bool kKFirst, u32 kStepK>
__device__ Place quarter(Place place, u32 q) {
  return {place.outer + (kKFirst ? q / 2 : q % 2) * 8,
          place.k + (kKFirst ? q % 2 : q / 2) * (kStepK / 2)};
}

// Of 16-bit values.
template <bool kKFirst, class Panel>
__device__ void load_fragment(u32 (&to)[4], Panel& panel, Place mine, Place step) {
  (Panel::kKMajor ? mine.outer : mine.k) += lane_id() % 8;
  load_matrices<!Panel::kKMajor>(to, &panel.at(quarter<kKFirst, 16>(mine, lane_id() / 8), step));
}

// T is what they multiply, with float32 for TF32. A complex product is four real ones.
template <class PanelA, class PanelB, u32 kRows, u32 kColumns, class T = typename PanelA::Element>
class TensorCores {
  static constexpr bool kHasParts = kIsComplex<typename PanelA::Element>;
  using Register = Choose<kSame<T, float64>, double, u32>;
  using Fragment = Register[1 + kHasParts][4];
  using Row = SumOf<T>[kColumns / 4];

 public:
  static constexpr u32 kStepK = sizeof(T) == 2 ? 16 : 8;
  static constexpr u32 kLaneRows = kRows / 8, kLaneColumns = kColumns / 4;

  struct Step {
    Fragment left[kRows / 16], right[kColumns / 16];
  };

  __device__ explicit TensorCores(Conjugated conjugated) : conjugated_(conjugated) {}

  __device__ auto sum(u32 i, u32 j) const {
    if constexpr (kHasParts) {
      return complex128(sums_[0][i][j], sums_[1][i][j]);
    } else {
      return sums_[0][i][j];
    }
  }
  __device__ static u32 row(u32 i) { return i * 8 + lane_id() / 4; }
  __device__ static u32 column(u32 j) { return j / 2 * 8 + lane_id() % 4 * 2 + j % 2; }

  __device__ void multiply(PanelA& a, Place a_corner, PanelB& b, Place b_corner, u32 k) {
    Fragment right[kColumns / 16];
#pragma unroll
    for (u32 j = 0; j < kColumns / 16; ++j) load<true>(right[j], b, b_corner, {16 * j, k});
#pragma unroll
    for (u32 i = 0; i < kRows / 16; ++i) {
      Fragment left;
      load<false>(left, a, a_corner, {16 * i, k});
      add(sums_[0] + 2 * i, left[0], right, 0);
      if constexpr (kHasParts) {
        add(sums_[1] + 2 * i, left[0], right, 1);
        add(sums_[1] + 2 * i, left[1], right, 0);
        add(sums_[0] + 2 * i, {-left[1][0], -left[1][1], -left[1][2], -left[1][3]}, right, 1);
      }
    }
  }

  // The two halves of `multiply`, for a real type.
  __device__ void fetch(Step& step, PanelA& a, Place a_corner, PanelB& b, Place b_corner, u32 k) {
#pragma unroll
    for (u32 j = 0; j < kColumns / 16; ++j) load<true>(step.right[j], b, b_corner, {16 * j, k});
#pragma unroll
    for (u32 i = 0; i < kRows / 16; ++i) load<false>(step.left[i], a, a_corner, {16 * i, k});
  }

  __device__ void add(const Step& step) {
#pragma unroll
    for (u32 i = 0; i < kRows / 16; ++i) add(sums_[0] + 2 * i, step.left[i][0], step.right, 0);
  }

 private:
  __device__ static void add(Row* rows, const Register (&left)[4], const Fragment* right,
                             u32 part) {
#pragma unroll
    for (u32 j = 0; j < kColumns / 8; ++j) {
      const Register* half = &right[j / 2][part][j % 2 * 2];
      mma<T>(&rows[0][2 * j], &rows[1][2 * j], left, half[0], half[1]);
    }
  }

  template <bool kKFirst, class Panel>
  __device__ void load(Fragment& to, Panel& panel, Place mine, Place step) const {
    const u32 lane = lane_id();
    if constexpr (sizeof(T) == 2) {
      load_fragment<kKFirst>(to[0], panel, mine, step);
    } else {
#pragma unroll
      for (u32 q = 0; q < 4; ++q) {
        const auto value =
            panel.at({mine.outer + lane / 4, mine.k + lane % 4}, quarter<kKFirst, kStepK>(step, q));
        if constexpr (kHasParts) {
          to[0][q] = value.real;
          to[1][q] = conjugate_if(kKFirst ? conjugated_.b : conjugated_.a, value).imaginary;
        } else {
          to[0][q] = kSame<T, float32> ? Register(round_to_tf32(value)) : Register(value);
        }
      }
    }
  }

  const Conjugated conjugated_;
  Row sums_[1 + kHasParts][kRows / 8] = {};
};

// For float64 and complex128. Where these cores are as fast as the float32 units, also for true
// float32 and complex64.
template <class PanelA, class PanelB, u32 kRows, u32 kColumns>
using Float64Cores = TensorCores<PanelA, PanelB, kRows, kColumns, float64>;

// One lane's kCount positions on a panel's outer axis, which it shares with kLanes - 1 others.
// They are chosen so that the lane reads whole vectors, whichever way the panel lies.
template <class Panel, u32 kCount, u32 kLanes>
struct LaneShare {
  static constexpr u32 kRun = Panel::kKMajor ? 1 : kCount < 4 ? kCount : 4;

  __device__ static u32 position(u32 lane, u32 i) {
    return (i / kRun * kLanes + lane) * kRun + i % kRun;
  }

  template <class T>
  __device__ static void load(T (&to)[4][kCount], Panel& panel, Place mine, u32 lane, u32 k) {
    mine.outer += position(lane, 0);
    constexpr u32 kAlongK = Panel::kKMajor ? 4 : 1;
#pragma unroll
    for (u32 step = 0; step < 4; step += kAlongK) {
#pragma unroll
      for (u32 i = 0; i < kCount; i += kRun) {
        using Values = Vector<T, kRun * kAlongK>;
        auto values = reinterpret_cast<Values&>(panel.at(mine, {position(0, i), k + step}));
#pragma unroll
        for (u32 v = 0; v < kRun * kAlongK; ++v) to[step + v / kRun][i + v % kRun] = values[v];
      }
    }
  }
};

// True float32, or complex64. The lanes form a grid of 8 x 4.
template <class PanelA, class PanelB, u32 kRows, u32 kColumns>
class FloatUnits {
  using T = typename PanelA::Element;
  using Rows = LaneShare<PanelA, kRows / 8, 8>;
  using Columns = LaneShare<PanelB, kColumns / 4, 4>;

 public:
  static constexpr u32 kStepK = 4, kLaneRows = kRows / 8, kLaneColumns = kColumns / 4;

  __device__ explicit FloatUnits(Conjugated conjugated) : conjugated_(conjugated) {}

  __device__ T sum(u32 i, u32 j) const { return sums_[i][j]; }
  __device__ static u32 row(u32 i) { return Rows::position(lane_id() / 4, i); }
  __device__ static u32 column(u32 j) { return Columns::position(lane_id() % 4, j); }

  __device__ void multiply(PanelA& a, Place a_corner, PanelB& b, Place b_corner, u32 k) {
    T left[kStepK][kRows / 8], right[kStepK][kColumns / 4];
    Rows::load(left, a, a_corner, lane_id() / 4, k);
    Columns::load(right, b, b_corner, lane_id() % 4, k);
#pragma unroll
    for (u32 step = 0; step < kStepK; ++step) {
#pragma unroll
      for (u32 i = 0; i < kRows / 8; ++i) {
#pragma unroll
        for (u32 j = 0; j < kColumns / 4; ++j) {
          add(sums_[i][j], conjugate_if(conjugated_.a, left[step][i]),
              conjugate_if(conjugated_.b, right[step][j]));
        }
      }
    }
  }

 private:
  __device__ static void add(float& sum, float a, float b) { sum = fmaf(a, b, sum); }
  __device__ static void add(complex64& sum, complex64 a, complex64 b) {
    sum.real = fmaf(-a.imaginary, b.imaginary, fmaf(a.real, b.real, sum.real));
    sum.imaginary = fmaf(a.imaginary, b.real, fmaf(a.real, b.imaginary, sum.imaginary));
  }

  const Conjugated conjugated_;
  T sums_[kRows / 8][kColumns / 4] = {};
};
