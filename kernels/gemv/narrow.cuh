// A float layer of a few features, such as a router, for a few tokens: a warp takes one output.
// cuBLAS needs 5 us for that, and cannot overlap with its neighbours.
#pragma once
#include "common/epilogue.cuh"
#include "common/prefetch.cuh"
#include "decoder/math.cuh"

template <class C>
struct NarrowGemv {
  struct Operands {
    const typename C::Value *x, *weight;
    typename C::Value* out;
    int features;
  };
  struct Shared {};

  const Operands& operands;
  const u32 output;
  const typename C::Value* row;

  DEVICE NarrowGemv(const Operands& operands, Shared&, u32 block)
      : operands(operands),
        output(block),
        row(operands.weight + block % operands.features * C::kWidth) {
    if (threadIdx.x == 0 && block < operands.features) prefetch_bytes(row, row + C::kWidth);
  }
  DEVICE bool idle() const { return false; }

  DEVICE void run() const {
    const float sum = warp_dot<C::kWidth>(row, operands.x + output / operands.features * C::kWidth);
    if (threadIdx.x == 0) store_output(operands.out + output, sum);
  }
};
