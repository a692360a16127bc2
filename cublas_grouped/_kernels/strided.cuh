// Arrays with any strides and any alignment.
#pragma once
#include "types.cuh"

struct Strided {
  char* data;
  i64 plane_stride, row_stride, column_stride;  // in bytes

  __device__ char* at(u32 plane, u32 row, u32 column) const {
    return data + plane * plane_stride + row * row_stride + column * column_stride;
  }
};

__device__ inline void copy_bytes(void* to, const void* from, u32 count) {
  for (u32 i = 0; i < count; ++i) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
}

template <class T>
__device__ T load(const char* address, bool aligned) {
  if (aligned) return *reinterpret_cast<const T*>(address);
  T value;
  copy_bytes(&value, address, sizeof(T));
  return value;
}
