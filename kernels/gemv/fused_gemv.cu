// The one-token product with its neighbours in a decoder folded in:
//
//   out = W * norm(gate(x, up)),   or with kAccumulate   residual += the same.
//
// Every block repeats the work on the input, which costs less than a launch of its own would.
// The config adds Input (the type of x), kGate, kNorm and kAccumulate.
#include "decoder/math.cuh"
#include "gemv/gemv.cuh"

template <class C>
struct FusedOperands {
  Layers<C> layers;
  const typename C::Value* up;
  const typename C::Value* norm_weight;
  float eps, norm_offset;
};

template <class C>
struct FusedToken {
  struct Stored {
    StoredValues<C, typename C::Input> x;
    StoredValues<C, typename C::Value> up, norm_weight;
    float norm_offset;

    DEVICE LaneValues before_norm() const {
      LaneValues result = x.values();
      if constexpr (C::kGate != kNoGate) {
        const LaneValues ups = up.values();
#pragma unroll
        for (int i = 0; i < 8; i++)
          result.values[i % 2][i / 2] =
              gated<C::kGate>(result.values[i % 2][i / 2], ups.values[i % 2][i / 2]);
      }
      return result;
    }

    // The norm's common factor comes later, as the gain.
    DEVICE LaneValues values() const {
      LaneValues result = before_norm();
      if constexpr (C::kNorm) {
        const LaneValues weights = norm_weight.values();
#pragma unroll
        for (int i = 0; i < 8; i++)
          result.values[i % 2][i / 2] *= weights.values[i % 2][i / 2] + norm_offset;
      }
      return result;
    }
  };

  const FusedOperands<C>& operands;
  BlockNorm<C::kWarps>& norm;
  float squares = 0;

  DEVICE Stored load(int k) const {
    Stored stored = {};
    stored.norm_offset = operands.norm_offset;
    stored.x.load(reinterpret_cast<const typename C::Input*>(operands.layers.items[0].x), k);
    if constexpr (C::kGate != kNoGate) stored.up.load(operands.up, k);
    if constexpr (C::kNorm) stored.norm_weight.load(operands.norm_weight, k);
    return stored;
  }

  DEVICE void observe(const Stored& stored) {
    const LaneValues lane = stored.before_norm();
#pragma unroll
    for (int i = 0; i < 8; i++) squares += lane.values[i % 2][i / 2] * lane.values[i % 2][i / 2];
  }

  DEVICE void share() {
    if constexpr (C::kNorm) norm.share(squares);
  }
  DEVICE float gain() const { return C::kNorm ? norm.gain(C::kIn, operands.eps) : 1.f; }
};

using C = GemvTraits<Config>;
using Body = Gemv<C, FusedToken<C>>;
using Norm = BlockNorm<C::kWarps>;
static_assert(sizeof(Body::Shared) + sizeof(Norm) <= C::kSharedBytes);

extern "C" __global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    bitlinear_fused_gemv(const __grid_constant__ FusedOperands<C> fused) {
  const Operands<C> operands = fused.layers.of_block(blockIdx.x);
  FusedToken<C> token{fused, at<Norm>(shared_memory() + sizeof(Body::Shared))};
  Body gemv(at<Body::Shared>(shared_memory()), operands.weight, token,
            (blockIdx.x - operands.first_block) * C::kFeatures);
  if (C::kNorm && blockIdx.x == 0 && threadIdx.x == 0)
    prefetch_bytes(fused.norm_weight, fused.norm_weight + C::kIn);
  gemv.prefetch();
  pdl_wait();
  pdl_trigger();

  float* residual = reinterpret_cast<float*>(operands.out) + gemv.feature();
  const float before = C::kAccumulate && gemv.owns_output() ? *residual : 0.f;
  const float result = gemv.run();
  if (!gemv.owns_output()) return;
  if constexpr (C::kAccumulate) *residual = before + result;
  else store_output(operands.out + gemv.feature(), result);
}
