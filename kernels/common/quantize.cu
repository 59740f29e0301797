// Quantizes each token to int8 once, ahead of a product whose many blocks would each repeat the
// work. One block takes one token. The config adds Quantized (how values are stored) and kThreads.
#include "common/quantize.cuh"

using C = Config;
constexpr int kPaddedIn = round_up(C::kIn, kPieceValues);
static_assert(C::kSharedBytes >= C::kThreads / 32 * sizeof(float));

extern "C" __global__ void __launch_bounds__(C::kThreads)
    bitlinear_quantize(const Operands<C> operands) {
  pdl_trigger();
  pdl_wait();
  const u64 token = blockIdx.x;
  u8* to = reinterpret_cast<u8*>(operands.out) + token * kPaddedIn * sizeof(C::Quantized);
  Quantizer<C, C::Quantized, 1, kPaddedIn, C::kThreads>().run(
      operands.x + token * C::kIn * sizeof(C::Value), 1, to, 0, operands.activation_scales + token,
      reinterpret_cast<float*>(shared_memory()));
}
