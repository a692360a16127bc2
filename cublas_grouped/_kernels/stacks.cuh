// A b that lies in two stacks, as a layer's gate and up may. Defined by the build: TWO_STACKS.
//
// Both have one layout. In a product with HALVES the second has the second half of the columns, and
// in the gradient of that product's rows it has the second half of k. Each kind of weights has the
// place of that stack as its `second`.
#pragma once

#ifndef TWO_STACKS
#define TWO_STACKS 0
#endif
[[maybe_unused]] constexpr bool kHasTwoStacks = TWO_STACKS;
