// target = scale * target + source, for one element. Defined by the build: the types TARGET and
// SOURCE.
#pragma once
#include "strided.cuh"

using Target = TARGET;
using Source = SOURCE;
using Wide = SumOf<Target>;  // a source is never wider, unless it is a sum to be rounded

constexpr u32 kThreads = 256, kTileElements = 2048;

// A null source is zero. `aligned` says that both lie at multiples of their size.
__device__ inline void blend_element(char* target, const char* source, const Scalar& scale,
                                     bool aligned, bool conjugates_source) {
  Wide value = source ? Wide(SumOf<Source>(load<Source>(source, aligned))) : 0;
  value = conjugate_if(conjugates_source, value);
  if (!scale.is_zero<Wide>()) value += scale.as<Wide>() * Wide(load<Target>(target, aligned));
  const Target result(value);
  if (aligned) {
    *reinterpret_cast<Target*>(target) = result;
  } else {
    copy_bytes(target, &result, sizeof(Target));
  }
}
