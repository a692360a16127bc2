// All of a layer's backward pass that lies between its products. A warp has one sorted slot.
//
// The slot adds `weight * activation(h) @ w_out`, and t is `dy @ w_out.T`. Each result may be null,
// and `activated` may take the place of a t of its own type:
//   activated = weight * activation(h), from which the gradient of w_out is made
//   dh        = weight * t, taken back through the activation
//   dweights  = t . activation(h) + dy . bias_out, in the slots' own order
//
// bias_gradient.cu has written that last term to `bias_dots`, in `bias_tiles` parts. Rows that came
// sorted have neither `weights` nor an `order`.
//
// float16 lacks the range for two of these. A scaled loss makes dy large, so t would overflow
// before it is weighted, and comes in float32. A small weight times a small activation would
// underflow, so `activated` leaves the weight out, and spread_weighted_rows.cu gives it to dy.
//
// Defined by the build: ROW, WEIGHT, DOT and WIDE (types), COUNT (the elements of a piece), and
// what activation.cuh needs.
#include "activation.cuh"
#include "routing.cuh"

constexpr bool kLacksRange = kSame<ROW, float16>;
using Piece = Vector<ROW, COUNT>;
using PieceOfT = Vector<Choose<kLacksRange, float, ROW>, COUNT>;

extern "C" __global__ void __launch_bounds__(kThreads)
    activation_gradient(const Piece* h, const PieceOfT* t, const WEIGHT* weights, const u32* order,
                        const u32* offsets, const WIDE* bias_dots, double alpha, double limit,
                        double shift, u32 groups, u32 slots, u32 width, u32 bias_tiles,
                        Piece* activated, Piece* dh, DOT* dweights) {
  const u64 row = begin_pass() / kWarp;
  if (row >= slots) return;
  const u32 slot = order ? order[row] : row;
  const bool counts = InGroups(offsets, groups).has(row);
  const WIDE weight = counts ? weights ? WIDE(weights[slot]) : 1 : 0;
  const ActivationIn<WIDE> activation{WIDE(alpha), WIDE(limit), WIDE(shift)};

  WIDE dot = 0;
  for (u32 tile = lane_id(); counts && tile < bias_tiles; tile += kWarp) {
    dot += bias_dots[u64(tile) * slots + row];
  }
  for (u32 piece = lane_id(); piece < width; piece += kWarp) {
    GateAndUp<ROW, COUNT> input, gradient;
    Piece scaled;
    PieceOfT incoming = {};
    input.load(h, row, width, piece);
    if (t) incoming = t[row * width + piece];
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      const auto [value, by_gate, by_up] = activation(input.gate(i), input.up(i));
      scaled[i] = ROW(kLacksRange ? value : weight * value);
      dot = fma(WIDE(incoming[i]), value, dot);
      gradient.gate(i) = ROW(weight * incoming[i] * by_gate);
      if (kGate != Gate::none) gradient.up(i) = ROW(weight * incoming[i] * by_up);
    }
    if (activated) activated[row * width + piece] = scaled;
    if (dh) gradient.store(dh, row, width, piece);
  }
  dot = warp_sum(dot);
  if (dweights && lane_id() == 0) dweights[slot] = DOT(counts ? dot : 0);
}
