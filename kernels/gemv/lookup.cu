// Rows of a ternary, int8 or float matrix, as floats. A thread takes kPiece neighbouring values.
// The config adds kPiece, kThreads, kTernary and, for the other two, the type Stored.
#include "common/epilogue.cuh"
#include "decoder/math.cuh"

template <class C>
struct LookupOperands {
  const long long* ids;  // or null, for the rows from the first on
  typename C::Value* out;
  Weight<C> weight;
  long long lowest_id;  // lower ids count as this one
  float factor;
};

template <class C>
struct Lookup {
  static constexpr int kPiece = C::kPiece;
  static constexpr int kSegments = ceil_div(C::kIn, C::kThreads* kPiece);
  using Piece = Vector<float, kPiece>;

  DEVICE static void run(const LookupOperands<C>& operands, u32 block) {
    const u64 row = block / kSegments;
    const int k = (block % kSegments * C::kThreads + threadIdx.x) * kPiece;
    if (k >= C::kIn) return;
    long long id = operands.ids ? operands.ids[row] : row;
    if (id < operands.lowest_id) id = operands.lowest_id;
    const bool exists = 0 <= id && id < operands.weight.features;
    Piece values = read(operands.weight, exists ? id : 0, k);
#pragma unroll
    for (int i = 0; i < kPiece; i++)
      values[i] *= exists ? operands.factor : __uint_as_float(0x7FFFFFFF);
    typename C::Value* out = operands.out + row * C::kIn + k;
    if constexpr (kPiece == 1) store_output(out, values[0]);
    else store_floats(out, values);
  }

 private:
  DEVICE static Piece read(const Weight<C>& weight, int feature, int k) {
    using Stored = typename C::Stored;
    Piece values = {};
    if constexpr (C::kTernary) {
#pragma unroll
      for (int base = 0; base < C::kBases; base++) {
        const float scale = to_float(weight.row_scales(base, feature)[k / C::kGroup]);
#pragma unroll
        for (int i = 0; i < kPiece; i++) {
          const int code = weight.row_codes(base, feature)[(k + i) / 4] >> (k + i) % 4 * 2;
          values[i] += ((code & 1) - (code >> 1 & 1)) * scale;
        }
      }
    } else {
      const Stored* from =
          reinterpret_cast<const Stored*>(weight.codes) + u64(feature) * C::kIn + k;
      const auto stored = at<Vector<Stored, kPiece>>(from);
#pragma unroll
      for (int i = 0; i < kPiece; i++) {
        if constexpr (kSame<Stored, Int8>)
          values[i] = static_cast<signed char>(stored[i].bits) *
                      to_float(weight.row_scales(0, feature)[k / C::kGroup]);
        else values[i] = to_float(stored[i]);
      }
    }
    return values;
  }
};

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    bitlinear_lookup(const LookupOperands<Config> operands) {
  pdl_wait();
  pdl_trigger();
  Lookup<Config>::run(operands, blockIdx.x);
}
