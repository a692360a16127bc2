// A warp's sums, kRows x kColumns, on the tensor cores or the float32 units.
//
// Each lane has `sums[i][j]`, the element at `row(i)` and `column(j)`. `multiply` adds kStepK of k,
// `k` past the warp's corner in each panel.
#pragma once
#include "portable/panel.cuh"

// T is what they multiply, with float32 for TF32.
template <class PanelA, class PanelB, u32 kRows, u32 kColumns, class T = typename PanelA::Element>
struct TensorCores {
  static constexpr u32 kStepK = sizeof(T) == 2 ? 16 : 8;

  SumOf<T> sums[kRows / 8][kColumns / 4] = {};

  __device__ static u32 row(u32 i) { return i * 8 + lane_id() / 4; }
  __device__ static u32 column(u32 j) { return j / 2 * 8 + lane_id() % 4 * 2 + j % 2; }

  __device__ void multiply(PanelA& a, Place a_corner, PanelB& b, Place b_corner, u32 k) {
    Register right[kColumns / 16][4];
#pragma unroll
    for (u32 j = 0; j < kColumns / 16; ++j) load<true>(right[j], b, b_corner, {16 * j, k});
#pragma unroll
    for (u32 i = 0; i < kRows / 16; ++i) {
      Register left[4];
      load<false>(left, a, a_corner, {16 * i, k});
#pragma unroll
      for (u32 j = 0; j < kColumns / 8; ++j) {
        mma<T>(&sums[2 * i][2 * j], &sums[2 * i + 1][2 * j], left, right[j / 2][j % 2 * 2],
               right[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

 private:
  using Register = Choose<kSame<T, float64>, double, u32>;

  // 16 of the outer axis by kStepK, in quarters. Each operand has them in the order that mma takes.
  template <bool kKFirst, class Panel>
  __device__ static void load(Register (&to)[4], Panel& panel, Place mine, Place step) {
    const auto quarter = [](Place place, u32 q) {
      return Place{place.outer + (kKFirst ? q / 2 : q % 2) * 8,
                   place.k + (kKFirst ? q % 2 : q / 2) * (kStepK / 2)};
    };
    const u32 lane = lane_id();
    if constexpr (sizeof(T) == 2) {
      (Panel::kKMajor ? mine.outer : mine.k) += lane % 8;
      load_matrices<!Panel::kKMajor>(to, &panel.at(quarter(mine, lane / 8), step));
    } else {
#pragma unroll
      for (u32 q = 0; q < 4; ++q) {
        const T value = panel.at({mine.outer + lane / 4, mine.k + lane % 4}, quarter(step, q));
        to[q] = kSame<T, float32> ? Register(round_to_tf32(value)) : Register(value);
      }
    }
  }
};

// True float32 and better, on GPUs whose float64 tensor cores are as fast as their float32 units.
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

  __device__ static void load(float (&to)[4][kCount], Panel& panel, Place mine, u32 lane, u32 k) {
    mine.outer += position(lane, 0);
    constexpr u32 kAlongK = Panel::kKMajor ? 4 : 1;
#pragma unroll
    for (u32 step = 0; step < 4; step += kAlongK) {
#pragma unroll
      for (u32 i = 0; i < kCount; i += kRun) {
        using Values = Vector<float, kRun * kAlongK>;
        auto values = reinterpret_cast<Values&>(panel.at(mine, {position(0, i), k + step}));
#pragma unroll
        for (u32 v = 0; v < kRun * kAlongK; ++v) to[step + v / kRun][i + v % kRun] = values[v];
      }
    }
  }
};

// True float32. The lanes form a grid of 8 x 4.
template <class PanelA, class PanelB, u32 kRows, u32 kColumns>
struct FloatUnits {
  using Rows = LaneShare<PanelA, kRows / 8, 8>;
  using Columns = LaneShare<PanelB, kColumns / 4, 4>;
  static constexpr u32 kStepK = 4;

  float sums[kRows / 8][kColumns / 4] = {};

  __device__ static u32 row(u32 i) { return Rows::position(lane_id() / 4, i); }
  __device__ static u32 column(u32 j) { return Columns::position(lane_id() % 4, j); }

  __device__ void multiply(PanelA& a, Place a_corner, PanelB& b, Place b_corner, u32 k) {
    float left[kStepK][kRows / 8], right[kStepK][kColumns / 4];
    Rows::load(left, a, a_corner, lane_id() / 4, k);
    Columns::load(right, b, b_corner, lane_id() % 4, k);
#pragma unroll
    for (u32 step = 0; step < kStepK; ++step) {
#pragma unroll
      for (u32 i = 0; i < kRows / 8; ++i) {
#pragma unroll
        for (u32 j = 0; j < kColumns / 4; ++j) {
          sums[i][j] = fmaf(left[step][i], right[step][j], sums[i][j]);
        }
      }
    }
  }
};
