// The product for one token, which is what decoding a single sequence runs on.
#include "gemv/gemv.cuh"

struct PlainToken {
  using Stored = StoredValues<Value>;
  const Value* x;

  DEVICE Stored load(int k) const {
    Stored stored;
    stored.load(x, k);
    return stored;
  }
  DEVICE void observe(const Stored&) {}
  DEVICE void share() {}
  DEVICE float gain() const { return 1.f; }
};

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bitlinear_gemv(const Layers<kLayers> layers) {
  const Operands operands = layers.mine();
  PlainToken token{reinterpret_cast<const Value*>(operands.x)};
  const int wanted_feature = (blockIdx.x - operands.first_block) * kFeatures;
  Gemv product(at<Shared>(shared_memory()), operands.weight, token, wanted_feature);
  product.prefetch();
  pdl_wait();
  pdl_trigger();
  const float result = product.run();
  if (product.owns_output()) store_output(operands.out + product.feature(), result);
}
