// Prepares the tokens once, ahead of a GEMM whose many blocks would each repeat the work. It may
// rotate them, quantize them, reorder each 64 inputs, and sort the rows by expert.
//
// The config adds Staged (how values are stored), kThreads, kQuantizes, kOrdered, kWaitsFirst,
// kRotation (a Hadamard block's size, or 0) and kTopK (rows that share a token; 0 without experts).
#include "common/hadamard.cuh"
#include "common/quantize.cuh"

using C = Config;
using Transform = Hadamard<greater(C::kRotation, 1), kPieceValues>;
constexpr int kPaddedIn = round_up(C::kIn, kPieceValues);
static_assert(C::kRotation <= C::kThreads * kPieceValues);

struct Shared {
  float maxima[32];
  alignas(16) float scratch[greater(Transform::kScratchFloats * C::kThreads, 4)];
};
static_assert(sizeof(Shared) <= C::kSharedBytes);

struct InputOperands {
  const u8* x;
  u8* staged;
  float* activation_scales;
  const Int8* signs;
  const int* places;  // where each row goes, or -1
  u32 rows;
};

// Rounds the result to the input's type, as a rotation by a kernel of its own would.
template <class C>
DEVICE void rotate(ValuePiece<C>& piece, const Int8* stored_signs, void* scratch) {
  Vector<float, kPieceValues> values;
  // Not ahead of int8, where a last bit could flip a rounding.
  if constexpr (C::kRotation >= 512 && kSame<typename C::Value, BFloat16> && !C::kQuantizes) {
    const Words signs = at<Words>(stored_signs);
    Vector<u32, 8> pairs;
#pragma unroll
    for (int i = 0; i < 8; i++) pairs[i] = signed_pair(piece.vectors[i / 4][i % 4], signs, i);
    auto sync = [] { __syncthreads(); };
    values = Hadamard<C::kRotation, kPieceValues>::of_pairs(pairs, scratch, sync);
  } else {
    Signs<kPieceValues> signs;
    signs.load(stored_signs);
#pragma unroll
    for (int i = 0; i < kPieceValues; i++) values[i] = piece[i];
    signs.apply(values);
    Transform::apply(values, scratch);
  }
#pragma unroll
  for (int i = 0; i < kPieceValues; i++) values[i] *= Transform::factor();
  piece.assign(values);
}

template <class C>
DEVICE void store_floats(u8* to, const ValuePiece<C>& piece, bool inside) {
  if constexpr (C::kOrdered) {
    store_ordered(to, piece.vectors, inside);
  } else {
#pragma unroll
    for (int i = 0; i < ValuePiece<C>::kVectors; i++)
      if (inside) at<Words>(to + 16 * i) = piece.vectors[i];
  }
}

// Quantizing needs a whole token in each block. Otherwise each thread takes a piece of some row.
template <class C>
DEVICE void stage(const InputOperands& operands, Shared& shared, u32 block) {
  constexpr int kRowPieces = kPaddedIn / kPieceValues;
  const u64 index = u64(block) * C::kThreads + threadIdx.x;
  const u32 row = C::kQuantizes ? block : index / kRowPieces;
  const int k = (C::kQuantizes ? threadIdx.x : index % kRowPieces) * kPieceValues;
  if (C::kRotation > 0 && k < C::kIn) prefetch_line(operands.signs + k);
  // With kWaitsFirst, all earlier kernels are done when the GEMM starts, so it may load weights.
  if (!C::kWaitsFirst) pdl_trigger();
  pdl_wait();
  if (C::kWaitsFirst) pdl_trigger();

  const int place = row >= operands.rows ? -1 : C::kTopK ? operands.places[row] : int(row);
  const u8* from =
      operands.x + u64(row / greater(C::kTopK, 1)) * C::kIn * sizeof(typename C::Value);
  u8* to = operands.staged + u64(place) * kPaddedIn * sizeof(typename C::Staged);
  auto transform = [&](ValuePiece<C>& piece, int k) {
    if constexpr (C::kRotation > 0)
      rotate(piece, operands.signs + lesser(k, C::kIn - kPieceValues), shared.scratch);
  };
  if constexpr (C::kQuantizes) {
    if (place < 0) return;
    Quantizer<C, typename C::Staged, 1, kPaddedIn, C::kThreads, 0, C::kOrdered>().run(
        from, 1, to, 0, operands.activation_scales + place, shared.maxima, transform);
  } else {
    ValuePiece<C> piece;
    piece.load(from, k, row < operands.rows ? C::kIn : 0);
    transform(piece, k);
    store_floats(to + k * sizeof(typename C::Staged), piece, place >= 0);
  }
}

extern "C" __global__ void __launch_bounds__(C::kThreads)
    bitlinear_input_pass(const InputOperands operands) {
  stage<C>(operands, at<Shared>(shared_memory()), blockIdx.x);
}
