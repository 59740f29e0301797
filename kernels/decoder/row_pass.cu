// The work on the input of a product, as a launch of its own. Each step is optional:
//
//   x += other;   y = norm(gate(x, other));   plain = y;   out = quantize(H(signs * y))
//
// With kInverse the signs follow H. A block takes a row, or one of its kSegments if no step needs
// the whole row. The rows of x and other lie kPitch apart. kOrdered is quantize.cuh's.
#include "common/hadamard.cuh"
#include "common/quantize.cuh"
#include "decoder/math.cuh"

template <class C>
struct RowOperands {
  typename C::Input* x;
  const typename C::Value* other;
  const typename C::Value* norm_weight;
  const Int8* signs;
  typename C::Value* plain;
  typename C::Output* out;
  float* activation_scales;
  float eps, norm_offset;
};

template <class C>
struct RowPass {
  static constexpr int kPiece = C::kPiece, kWarps = C::kThreads / 32;
  using Piece = Vector<float, kPiece>;
  using Rotation =
      Hadamard<greater(C::kRotation, 1), greater(kPiece, 4), lesser(greater(kPiece, 4), 8)>;
  static_assert(C::kSegments == 1 || !(C::kNorm || C::kQuantize));

  struct Shared {
    alignas(16) float scratch[greater(C::kThreads * Rotation::kScratchFloats, 1)];
    BlockNorm<kWarps> norm;
    u32 maxima[kWarps];
  };

  Shared& shared;
  const RowOperands<C>& operands;
  const u64 row;
  const int segment;
  Signs<greater(kPiece, 4)> signs[C::kTurns];
  Vector<typename C::Value, kPiece> norm_weights[C::kTurns];
  Piece values[C::kTurns] = {};

  DEVICE RowPass(Shared& shared, const RowOperands<C>& operands, u32 block)
      : shared(shared),
        operands(operands),
        row(block / C::kSegments),
        segment(block % C::kSegments) {}

  DEVICE void load_constants() {
    each_piece([&](int turn, int column) {
      if constexpr (C::kRotation > 0) signs[turn].load(operands.signs + column);
      if constexpr (C::kNorm)
        norm_weights[turn] = at<Vector<typename C::Value, kPiece>>(operands.norm_weight + column);
    });
  }

  DEVICE void run() {
    load();
    if constexpr (C::kNorm) normalize();
    if constexpr (C::kPlain) store(operands.plain);
    if constexpr (C::kRotation > 0) rotate();
    if constexpr (C::kQuantize) store_int8();
    else if constexpr (C::kOrdered) store_ordered_floats();
    else store(operands.out);
  }

 private:
  DEVICE int column_of(int turn) const {
    return ((segment * C::kTurns + turn) * C::kThreads + threadIdx.x) * kPiece;
  }
  DEVICE u8* out_bytes(int turn) const {
    return reinterpret_cast<u8*>(operands.out + row * C::kWidth + column_of(turn));
  }

  template <class Visit>
  DEVICE void each_piece(Visit visit) const {
#pragma unroll
    for (int turn = 0; turn < C::kTurns; turn++) {
      if (column_of(turn) < C::kWidth) visit(turn, column_of(turn));
    }
  }

  DEVICE void load() {
    each_piece([&](int turn, int column) {
      Piece& piece = values[turn] = load_floats<kPiece>(operands.x + row * C::kPitch + column);
      if constexpr (C::kAdd || C::kGate != kNoGate) {
        const Piece other = load_floats<kPiece>(operands.other + row * C::kPitch + column);
#pragma unroll
        for (int i = 0; i < kPiece; i++)
          piece[i] = C::kAdd ? piece[i] + other[i] : gated<C::kGate>(piece[i], other[i]);
      }
    });
    if constexpr (C::kAdd) store(operands.x);
  }

  DEVICE void normalize() {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < C::kTurns * kPiece; i++)
      squares += values[i / kPiece][i % kPiece] * values[i / kPiece][i % kPiece];
    shared.norm.share(squares);
    __syncthreads();
    const float gain = shared.norm.gain(C::kWidth, operands.eps);
    each_piece([&](int turn, int) {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[turn][i] *= gain * (to_float(norm_weights[turn][i]) + operands.norm_offset);
    });
  }

  DEVICE void rotate() {
#pragma unroll
    for (int turn = 0; turn < C::kTurns; turn++) {
      if (!C::kInverse) signs[turn].apply(values[turn]);
      Rotation::apply(values[turn], shared.scratch);
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[turn][i] *= Rotation::factor();
      if (C::kInverse) signs[turn].apply(values[turn]);
    }
  }

  template <class T>
  DEVICE void store(T* to) const {
    each_piece(
        [&](int turn, int column) { store_floats(to + row * C::kWidth + column, values[turn]); });
  }

  DEVICE void store_ordered_floats() const {
#pragma unroll
    for (int turn = 0; turn < C::kTurns; turn++) {
      Words vectors[2];
#pragma unroll
      for (int i = 0; i < 8; i++)
        vectors[i / 4][i % 4] =
            round_pair<typename C::Output>(values[turn][2 * i], values[turn][2 * i + 1]);
      store_ordered(out_bytes(turn), vectors, column_of(turn) < C::kWidth);
    }
  }

  DEVICE void store_int8() {
    static_assert(kPiece == kPieceValues);
    float own = Quantization::kFloor;
#pragma unroll
    for (int i = 0; i < C::kTurns * kPiece; i++)
      own = max_or_nan(own, fabsf(values[i / kPiece][i % kPiece]));
    // The bits of floats order like their magnitudes, with NaN on top.
    u32 largest = __reduce_max_sync(~0u, __float_as_uint(own));
    if (threadIdx.x % 32 == 0) shared.maxima[threadIdx.x / 32] = largest;
    __syncthreads();
    largest = __reduce_max_sync(~0u, shared.maxima[lesser(threadIdx.x % 32, kWarps - 1)]);
    const Quantization quantization(__uint_as_float(largest));
    if (threadIdx.x == 0) operands.activation_scales[row] = quantization.inverse;
#pragma unroll
    for (int turn = 0; turn < C::kTurns; turn++)
      store_quantized<typename C::Output, C::kOrdered>(out_bytes(turn), values[turn], quantization,
                                                       column_of(turn) < C::kWidth);
  }
};

using C = Config;
using Body = RowPass<C>;
static_assert(sizeof(Body::Shared) <= C::kSharedBytes);

extern "C" __global__ void __launch_bounds__(C::kThreads)
    bitlinear_row_pass(const __grid_constant__ RowOperands<C> operands) {
  Body pass(at<Body::Shared>(shared_memory()), operands, blockIdx.x);
  if (C::kEarly) pass.load_constants();
  pdl_wait();
  pdl_trigger();
  if (!C::kEarly) pass.load_constants();
  pass.run();
}
