// The one-token product with its neighbours in a decoder folded in:
//
//   out = W * norm(gate(x, up)),   or with kAccumulate   residual += the same.
//
// Every block repeats the work on the input, which costs less than a launch of its own would.
// Python defines Input (the type of x), kGate, kNorm and kAccumulate.
#include "decoder/math.cuh"
#include "gemv/gemv.cuh"

struct FusedOperands {
  Layers<kLayers> layers;
  const Value* up;
  const Value* norm_weight;
  float eps;
};

struct FusedToken {
  struct Stored {
    StoredValues<Input> x;
    StoredValues<Value> up, norm_weight;

    DEVICE LaneValues before_norm() const {
      LaneValues result = x.values();
      if constexpr (kGate != kNoGate) {
        const LaneValues ups = up.values();
#pragma unroll
        for (int i = 0; i < 8; i++)
          result.values[i % 2][i / 2] =
              gated<kGate>(result.values[i % 2][i / 2], ups.values[i % 2][i / 2]);
      }
      return result;
    }

    // The norm's common factor comes later, as the gain.
    DEVICE LaneValues values() const {
      LaneValues result = before_norm();
      if constexpr (kNorm) {
        const LaneValues weights = norm_weight.values();
#pragma unroll
        for (int i = 0; i < 8; i++) result.values[i % 2][i / 2] *= weights.values[i % 2][i / 2];
      }
      return result;
    }
  };

  const FusedOperands& operands;
  BlockNorm<kWarps>& norm;
  float squares = 0;

  DEVICE Stored load(int k) const {
    Stored stored = {};
    stored.x.load(reinterpret_cast<const Input*>(operands.layers.items[0].x), k);
    if constexpr (kGate != kNoGate) stored.up.load(operands.up, k);
    if constexpr (kNorm) stored.norm_weight.load(operands.norm_weight, k);
    return stored;
  }

  DEVICE void observe(const Stored& stored) {
    const LaneValues lane = stored.before_norm();
#pragma unroll
    for (int i = 0; i < 8; i++) squares += lane.values[i % 2][i / 2] * lane.values[i % 2][i / 2];
  }

  DEVICE void share() {
    if constexpr (kNorm) norm.share(squares);
  }
  DEVICE float gain() const { return kNorm ? norm.gain(kIn, operands.eps) : 1.f; }
};

static_assert(sizeof(Shared) + sizeof(BlockNorm<kWarps>) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bitlinear_fused_gemv(const __grid_constant__ FusedOperands fused) {
  const Operands operands = fused.layers.mine();
  FusedToken token{fused, at<BlockNorm<kWarps>>(shared_memory() + sizeof(Shared))};
  Gemv product(at<Shared>(shared_memory()), operands.weight, token,
                        (blockIdx.x - operands.first_block) * kFeatures);
  if (kNorm && blockIdx.x == 0 && threadIdx.x == 0)
    prefetch_bytes(fused.norm_weight, fused.norm_weight + kIn);
  product.prefetch();
  pdl_wait();
  pdl_trigger();

  float* residual = reinterpret_cast<float*>(operands.out) + product.feature();
  const float before = kAccumulate && product.owns_output() ? *residual : 0.f;
  const float result = product.run();
  if (!product.owns_output()) return;
  if constexpr (kAccumulate) *residual = before + result;
  else store_output(operands.out + product.feature(), result);
}
