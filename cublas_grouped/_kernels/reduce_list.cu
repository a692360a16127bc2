// Turns the partial sums of a list into results. The links of a chain are added in the list's
// order, by the arithmetic of a pair that writes its own.
//
// A block takes 32 elements of one matrix. Defined by the build: the types OPERAND and RESULT.
#include "launch.cuh"
#include "table.cuh"

using Operand = OPERAND;
using Result = RESULT;
using Sum = SumOf<Operand>;

constexpr u32 kWarps = 8;
constexpr u32 kLinksEach = sizeof(Sum) > 8 ? 8 : 16, kLinks = kWarps * kLinksEach;  // at a time

// All that most links need of their pair, which is too far away to be read in turn.
struct Link {
  Sum alpha;
  u64 partials : 63;
  u64 is_simple : 1;  // it has one split, and no bias
};

// One element of the partial sums of any link.
struct Element {
  const Sum* partials;
  u32 row, column;
  bool may_be_left_out;  // of a mirrored pair

  __device__ Sum sum(const Pair& pair, u32 first_split, u32 step) const {
    const u32 rows = pair.rows, columns = pair.columns, k_splits = pair.k_splits;
    const bool mirrors = may_be_left_out && pair.is_mirrored();
    const Sum* const mine =
        partials + pair.partials + (mirrors ? column * rows + row : row * columns + column);
    Sum sum = 0;
#pragma unroll 8
    for (u32 split = first_split; split < k_splits; split += step) {
      sum += mine[u64(split) * rows * columns];
    }
    return sum;
  }

  __device__ Sum term(const Pair& pair, Sum sum) const {
    return affine<Operand, Result>(pair.out, 0, column, pair.alpha<Sum>(), Vector<Sum, 1>{sum})[0];
  }
};

// The `links` pairs from `first_link` on have partial sums for one matrix.
struct Reduction {
  u32 first_link, links;
  u32 first_block;
};

__device__ inline Reduction reduction_of_block(const List& list) {
  u32 first = 0;
  for (u32 count = list.reductions; count > 1; count -= count / 2) {
    if (list.entry(kReducedFirstBlocks, first + count / 2) <= blockIdx.x) first += count / 2;
  }
  return {u32(list.entry(kReducedFirstLinks, first)), u32(list.entry(kReducedLinks, first)),
          u32(list.entry(kReducedFirstBlocks, first))};
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    reduce_list(const __grid_constant__ List list) {
  __shared__ Sum terms[kLinks][kWarp];
  __shared__ Link links[kLinks];
  const Reduction job = reduction_of_block(list);
  const Pair head = list.pair_at_link(job.first_link);
  const u32 columns = head.columns;
  const u32 warp = threadIdx.x / kWarp, lane = lane_id(), size = u32(head.rows) * columns;
  const u32 wanted = (blockIdx.x - job.first_block) * kWarp + lane, index = min(wanted, size - 1);
  const u32 row = index / columns, column = index % columns;
  const Element element{reinterpret_cast<const Sum*>(list.partials), row, column,
                        column - column % list.tile_columns > row};
  const bool is_writer = warp == 0 && wanted < size, conjugated = head.out.conjugated.out;
  auto& target = *reinterpret_cast<Result*>(head.out.at(0, row, column));
  Scalar beta = head.out.beta;
  wait_for_earlier_grids();
  let_next_grid_start();

  Result result = is_writer && !beta.is_zero<Sum>() ? target : Result(0);
  const auto add = [&](Sum term) {
    if (!beta.is_zero<Sum>()) term = plus_old(term, beta, result, conjugated);
    result = Result(conjugate_if(conjugated, term));
    beta = {1, 0};
  };

  if (job.links == 1) {  // the warps share its splits
    terms[warp][lane] = element.sum(head, warp, kWarps);
    __syncthreads();
    if (!is_writer) return;
    Sum sum = terms[0][lane];
    for (u32 share = 1; share < kWarps; ++share) sum += terms[share][lane];
    add(element.term(head, sum));
    target = result;
    return;
  }

  for (u32 first = 0; first < job.links; first += kLinks) {
    const u32 count = min(kLinks, job.links - first);
    if (threadIdx.x < kLinks) {
      const Pair pair = list.pair_at_link(job.first_link + first + min(threadIdx.x, count - 1));
      links[threadIdx.x] = {pair.alpha<Sum>(), pair.partials, pair.k_splits == 1 && !pair.out.bias};
    }
    __syncthreads();
    Sum sums[kLinksEach];
#pragma unroll  // with no branch between them, these loads overlap
    for (u32 j = 0; j < kLinksEach; ++j) {
      sums[j] = element.partials[links[warp + j * kWarps].partials + index];
    }
#pragma unroll
    for (u32 j = 0; j < kLinksEach; ++j) {
      terms[warp + j * kWarps][lane] = rounded_product(links[warp + j * kWarps].alpha, sums[j]);
    }
    for (u32 i = warp; i < count; i += kWarps) {
      if (links[i].is_simple) continue;
      const Pair pair = list.pair_at_link(job.first_link + first + i);
      terms[i][lane] = element.term(pair, element.sum(pair, 0, 1));
    }
    __syncthreads();
    if (is_writer) {
#pragma unroll 8
      for (u32 i = 0; i < count; ++i) add(terms[i][lane]);
    }
  }
  if (is_writer) target = result;
}
