// The product for one token, which is what decoding a single sequence runs on.
#include "vector_product.cuh"

struct PlainToken {
  using Stored = StoredValues<Value>;
  const Value* x;

  DEVICE Stored load(int k) const {
    Stored stored;
    stored.load(x, k);
    return stored;
  }
  DEVICE void observe(const Stored&) {}
  DEVICE float gain() const { return 1.f; }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) bitlinear_vector(const Operands operands) {
  PlainToken token{reinterpret_cast<const Value*>(operands.x)};
  const int wanted_feature = blockIdx.x * kFeatures;
  VectorProduct product(at<Shared>(shared_memory()), operands.weight, token, wanted_feature);
  product.prefetch();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const float result = product.run();
  const int feature = product.first_feature + threadIdx.x;
  if (threadIdx.x < kFeatures && feature >= wanted_feature) store_output(operands.out + feature, result);
}
