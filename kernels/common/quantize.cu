// Rounds each token to int8 once, ahead of a product whose many blocks would each repeat the work.
// One block takes one token. Python defines Quantized (how the values are stored) and kThreads.
#include "common/quantize.cuh"

constexpr int kPaddedIn = round_up(kIn, kPieceValues);
static_assert(kSharedBytes >= kThreads / 32 * sizeof(float));

extern "C" __global__ void __launch_bounds__(kThreads) bitlinear_quantize(const Operands operands) {
  pdl_trigger();
  pdl_wait();
  const u64 token = blockIdx.x;
  u8* to = reinterpret_cast<u8*>(operands.out) + token * kPaddedIn * sizeof(Quantized);
  Quantizer<Quantized, 1, kPaddedIn, kThreads>().run(operands.x + token * kIn * sizeof(Value), 1, to,
                                                   0, operands.activation_scales + token,
                                                   reinterpret_cast<float*>(shared_memory()));
}
