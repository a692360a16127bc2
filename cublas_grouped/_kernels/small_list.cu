// A list of very small products, or of matrices times vectors, for which a tile is mostly padding.
//
// Each job has a team of threads, which read the operands straight from global memory. An element
// of the result has `k_lanes * link_lanes` neighbouring threads, which share its k and its chain's
// links. Their sums meet in a fixed order. All three numbers are powers of two.
//
// Defined by the build: the types OPERAND and RESULT, and HAS_CHAINS.
#include "launch.cuh"
#include "table.cuh"

using Operand = OPERAND;
using Result = RESULT;
using Sum = SumOf<Operand>;

constexpr bool kHasChains = HAS_CHAINS;
constexpr u32 kThreads = 128;
constexpr u32 kElements = kHasChains ? 1 : 4;  // that a thread works on at a time

// Adds up the values of each `end` neighbouring lanes, of which each `first` hold the same already.
// Unlike `warp_sum`, it needs no other lane of the warp to take part.
template <class T>
__device__ T sum_of_lanes(T value, u32 first, u32 end) {
  if constexpr (kIsComplex<T>) {
    return {sum_of_lanes(value.real, first, end), sum_of_lanes(value.imaginary, first, end)};
  } else {
    const u32 lanes = kAllLanes >> (kWarp - end) << (lane_id() & -end);
    for (u32 distance = first; distance < end; distance *= 2) {
      value += __shfl_xor_sync(lanes, value, distance);
    }
    return value;
  }
}

// Returns one lane's share of a row of a times a column of b.
__device__ inline Sum partial_product(const Pair& pair, u32 row, u32 column, u32 lane, u32 lanes) {
  const char* a = pair.a.data + row * pair.a.outer_stride + lane * pair.a.k_stride;
  const char* b = pair.b.data + column * pair.b.outer_stride + lane * pair.b.k_stride;
  const i64 a_step = lanes * pair.a.k_stride, b_step = lanes * pair.b.k_stride;
  const Conjugated conjugated = pair.out.conjugated;

  constexpr u32 kBatch = 4;  // loads of each operand that are in flight together
  Sum sum = 0;
  for (int left = u32(pair.k) - lane; left > 0; left -= kBatch * lanes) {
    Sum lefts[kBatch], rights[kBatch];
#pragma unroll
    for (u32 j = 0; j < kBatch; ++j, a += a_step, b += b_step) {
      const bool is_within = int(j * lanes) < left;
      lefts[j] = is_within ? Sum(*reinterpret_cast<const Operand*>(a)) : 0;
      rights[j] = is_within ? Sum(*reinterpret_cast<const Operand*>(b)) : 0;
    }
#pragma unroll
    for (u32 j = 0; j < kBatch; ++j) {
      sum += conjugate_if(conjugated.a, lefts[j]) * conjugate_if(conjugated.b, rights[j]);
    }
  }
  return sum;
}

__device__ inline u32 log2_of(u32 power_of_two) { return __ffs(power_of_two) - 1; }

#if __CUDA_ARCH__ >= 1000  // where ptxas would spill to fit one more block
#define LAUNCH_BOUNDS __launch_bounds__(kThreads, 1)
#else
#define LAUNCH_BOUNDS __launch_bounds__(kThreads)
#endif

extern "C" __global__ void LAUNCH_BOUNDS small_list(const __grid_constant__ List list) {
  // Find this thread's job, its first element, and its share of that.
  const u32 thread = blockIdx.x * kThreads + threadIdx.x, lanes = list.k_lanes * list.link_lanes;
  const u32 job = thread >> log2_of(list.team), member = thread & list.team - 1;
  const u32 lane = member & lanes - 1;
  const u32 k_lane = lane & list.k_lanes - 1, link_lane = lane >> log2_of(list.k_lanes);
  wait_for_earlier_grids();
  let_next_grid_start();
  if (job >= list.jobs) return;
  const u32 first_link = kHasChains ? list.entry(kFirstLinks, job) : job;
  const u32 end_link = kHasChains ? list.entry(kFirstLinks, job + 1) : job + 1;
  const u32 step = list.team >> log2_of(lanes);  // from one of a thread's elements to the next
  const Pair head = kHasChains ? list.pair_at_link(first_link) : list.pair(job);
  const u32 columns = head.columns, elements = u32(head.rows) * columns;

  // Reading a pair takes longer than a short sum does, so it is read once for several elements.
  for (u32 first = member >> log2_of(lanes); first < elements; first += kElements * step) {
    Sum totals[kElements] = {};
    const auto each_element = [&](auto visit) {
#pragma unroll
      for (u32 i = 0, index = first; i < kElements; ++i, index += step) {
        if (index >= elements) break;
        visit(totals[i], index / columns, index % columns);
      }
    };

    // Add up `alpha * a @ b + bias` over the chain.
    for (u32 link = first_link + link_lane; link < end_link; link += list.link_lanes) {
      const Pair pair = kHasChains ? list.pair_at_link(link) : head;
      each_element([&](Sum& total, u32 row, u32 column) {
        const Sum share = partial_product(pair, row, column, k_lane, list.k_lanes);
        const Vector<Sum, 1> sum{sum_of_lanes(share, 1, list.k_lanes)};
        total += affine<Operand, Result>(pair.out, 0, column, pair.alpha<Sum>(), sum)[0];
      });
    }

    // Add `beta * out`, and round once.
    each_element([&](Sum total, u32 row, u32 column) {
      if (kHasChains) total = sum_of_lanes(total, list.k_lanes, lanes);
      if (lane != 0) return;
      auto& target = *reinterpret_cast<Result*>(head.out.at(0, row, column));
      const bool conjugated = head.out.conjugated.out;
      if (!head.out.beta.is_zero<Sum>()) total = plus_old(total, head.out.beta, target, conjugated);
      target = Result(conjugate_if(conjugated, total));
    });
  }
}
