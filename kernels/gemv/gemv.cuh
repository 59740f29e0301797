// The product of one token with kFeatures features, by one block. They need not fill their tiles
// of 16: an even share of the loads for each SM is worth some idle tensor-core rows.
//
// The block's kWarps warps take K tiles of 256 inputs in turn. A warp loads the codes of its K tile
// straight into registers, converts its own inputs meanwhile, and meets the others only at the end.
#pragma once
#include "common/codes.cuh"
#include "common/epilogue.cuh"
#include "common/prefetch.cuh"
#include "gemv/token.cuh"

template <class Config>
struct GemvTraits : Config {
  static constexpr int kThreads = 32 * Config::kWarps;
  static constexpr int kTiles = ceil_div(Config::kFeatures, 16);
  static constexpr int kNumKTiles = ceil_div(Config::kIn, kTileK);
  static constexpr int kRounds = ceil_div(kNumKTiles, Config::kWarps);
  static_assert(Config::kFeatures <= kThreads && Config::kWarps <= kNumKTiles);

  static constexpr int kDigits = Config::kInt8 ? 1 : 4;
  // A pair of lanes must stay inside a group. Where its 128 inputs may span two, the lanes trade
  // words and go through them in two parts.
  static constexpr int kParts = Config::kGroups > 1 && Config::kGroup % 128 ? 2 : 1;
  static constexpr int kPartWords = 4 / kParts;
  // How often the lanes of a quad, between them, count each product.
  static constexpr int kRepeats = (Config::kGroups == 1 ? 2 : 1) * (Config::kInt8 ? 2 : 1);
};

// One warp's weights for a K tile. A lane holds 64 inputs of features quad and quad + 8 of each
// tile.
template <class C>
struct KTileWeights {
  CodePiece<C> codes[C::kTiles][C::kBases][2] = {};
  typename C::Scale scales[C::kTiles][C::kBases][2] = {};

  const u8* first_codes;
  const typename C::Scale* first_scales;
  const Weight<C>& weight;

  DEVICE KTileWeights(const Weight<C>& weight, int first_feature) : weight(weight) {
    const u64 feature = first_feature + threadIdx.x % 32 / 4;
    first_codes = weight.codes + feature * C::kRowBytes + threadIdx.x % 4 * 16;
    first_scales = weight.scales + (C::kMatrixScale ? 0 : feature * C::kGroups);
    pin(first_codes);
  }

  DEVICE void load(u32 k) {
    const u32 input = k + threadIdx.x % 4 * 64;
    const u32 group =
        C::kIn % kTileK ? lesser(input / C::kGroup, C::kGroups - 1) : input / C::kGroup;
#pragma unroll
    for (int i = 0; i < C::kTiles * C::kBases * 2; i++) {
      const int tile = i / 2 / C::kBases, base = i / 2 % C::kBases, half = i % 2,
                feature = 16 * tile + 8 * half;
      const u64 plane = u64(base) * weight.features;
      if (feature >= C::kFeatures ||
          feature + 8 > C::kFeatures && feature + threadIdx.x % 32 / 4 >= C::kFeatures)
        continue;
      if (C::kIn % kTileK == 0 || input < C::kIn)
        codes[tile][base][half].load(
            weight, first_codes + k / 4 + plane * C::kRowBytes + feature * C::kRowBytes);
      if constexpr (!C::kScaleLast)
        scales[tile][base][half] =
            C::kMatrixScale ? first_scales[base]
                            : (first_scales + group + plane * C::kGroups)[feature * C::kGroups];
    }
  }

  DEVICE void multiply(float (&totals)[C::kTiles][2], const Words (&token)[4], float unit) const {
#pragma unroll
    for (int tile = 0; tile < C::kTiles; tile++) {
      float scaled[2] = {};
#pragma unroll
      for (int base = 0; base < C::kBases; base++) {
        const Words upper = traded(codes[tile][base][0].words());
        const Words lower =
            16 * tile + 8 < C::kFeatures ? traded(codes[tile][base][1].words()) : Words{};
        int sums[C::kParts][4] = {};
#pragma unroll
        for (int word = 0; word < 4; word++) {
          const u32 a = recode(upper[word]), b = recode(lower[word]);
#pragma unroll
          for (int j = 0; j < 4; j += 2)
            mma<Int8>(
                sums[word / C::kPartWords],
                {pick_bytes(a, j), pick_bytes(b, j), pick_bytes(a, j + 1), pick_bytes(b, j + 1)},
                token[word][j], token[word][j + 1]);
        }
#pragma unroll
        for (int i = 0; i < 2 * C::kParts; i++) {
          const int half = i % 2, part = i / 2;
          const int* digits = &sums[part][2 * half];
          const float sum = float(C::kInt8 ? digits[0] : digits[0] + 256 * digits[1]);
          float scale = C::kScaleLast ? 1.f : to_float(scales[tile][base][half]);
          if constexpr (C::kParts == 2)
            scale = __shfl_sync(~0u, scale, threadIdx.x % 32 / 2 * 2 + part);
          scaled[half] = C::kScaleLast ? sum : fmaf(sum, scale, scaled[half]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; half++)
        totals[tile][half] = fmaf(scaled[half], unit, totals[tile][half]);
    }
  }

 private:
  // Afterwards both lanes of a pair hold two words of the even lane's, then two of the odd lane's.
  DEVICE static Words traded(const Words& own) {
    if constexpr (C::kParts == 1) return own;
    const bool odd = threadIdx.x % 2;
    const u32 first = __shfl_xor_sync(~0u, odd ? own[0] : own[2], 1),
              second = __shfl_xor_sync(~0u, odd ? own[1] : own[3], 1);
    return {odd ? first : own[0], odd ? second : own[1], odd ? own[2] : first,
            odd ? own[3] : second};
  }
};

// A Token has a type Stored with `values()`, and `load(k)` to get one. `observe(stored)` sees each
// K tile once; then come `share()`, a block barrier, and `gain()`, a factor on all the values.
template <class C, class Token>
struct Gemv {
  struct Shared {
    KTileInputs<C> k_tiles[C::kWarps];
    Vector<float, 2> sums[C::kWarps][16 * C::kTiles];
    u32 maxima[C::kWarps];
  };

  Shared& shared;
  const Weight<C>& weight;
  Token& token;
  // The last block moves back to lie inside the matrix, so that no load needs a guard.
  const int wanted_feature, first_feature;
  const int warp = threadIdx.x / 32;
  KTileWeights<C> weights;

  DEVICE Gemv(Shared& shared, const Weight<C>& weight, Token& token, int wanted_feature)
      : shared(shared),
        weight(weight),
        token(token),
        wanted_feature(wanted_feature),
        first_feature(lesser(wanted_feature, weight.features - C::kFeatures)),
        weights(weight, first_feature) {}

  DEVICE int feature() const { return first_feature + threadIdx.x; }
  DEVICE bool owns_output() const {
    return threadIdx.x < C::kFeatures && feature() >= wanted_feature;
  }

  DEVICE bool has_k_tile(int round) const {
    return (round + 1) * C::kWarps <= C::kNumKTiles || round * C::kWarps + warp < C::kNumKTiles;
  }
  DEVICE int k_tile_k(int round) const { return (round * C::kWarps + warp) * kTileK; }

  // Before the wait for the previous kernel. kEarly is for weights that no kernel is writing.
  DEVICE void prefetch() {
    if (C::kEarly) weights.load(k_tile_k(0));
    prefetch_weights(weight, first_feature, 0, C::kIn);
  }

  // Returns the output of feature().
  DEVICE float run() {
    typename Token::Stored stored = token.load(k_tile_k(0));
    if (!C::kEarly) weights.load(k_tile_k(0));
    StoredTerms<C> terms = {};
    if (threadIdx.x < C::kFeatures) terms.load(weight, feature());
    const Quantization quantization = C::kInt8 ? find_quantization(stored) : Quantization(1.f);

    float totals[C::kTiles][2] = {};
#pragma unroll 1
    for (int round = 0;;) {
      float unit = 1.f;
      if constexpr (C::kInt8) {
        shared.k_tiles[warp].write_quantized(stored.values(), quantization);
      } else {
        token.observe(stored);
        unit = shared.k_tiles[warp].write_digits(stored.values());
      }
      __syncwarp();
      Words operands[4];
      shared.k_tiles[warp].read(operands);
      const bool more = ++round < C::kRounds && has_k_tile(round);
      const KTileWeights<C> current = weights;
      if (more) stored = token.load(k_tile_k(round));
      if (more && C::kFetchAhead) weights.load(k_tile_k(round));
      current.multiply(totals, operands, unit);
      if (!more) break;
      if (!C::kFetchAhead) weights.load(k_tile_k(round));
      __syncwarp();
    }

    if (!C::kInt8) token.share();
    const float sum = add_up(totals);
    const FeatureTerms last = terms.times(kCodeUnit<Int8> / C::kRepeats);
    return sum * (C::kInt8 ? quantization.inverse : token.gain()) * last.factor + last.bias;
  }

 private:
  DEVICE Quantization find_quantization(const typename Token::Stored& first) {
    u32 largest = 0;
#pragma unroll(C::kRounds < 8 ? C::kRounds : 4)
    for (int round = 0; round < C::kRounds; round++) {
      if (!has_k_tile(round)) continue;
      const typename Token::Stored stored = round ? token.load(k_tile_k(round)) : first;
      token.observe(stored);
      largest = greater(largest, stored.values().largest());
    }
    largest = __reduce_max_sync(~0u, largest);
    if (threadIdx.x % 32 == 0) shared.maxima[warp] = largest;
    token.share();
    __syncthreads();
    largest = __reduce_max_sync(~0u, shared.maxima[lesser(threadIdx.x % 32, C::kWarps - 1)]);
    const float gain = token.gain();
    Quantization quantization(max_or_nan(__uint_as_float(largest) * gain, Quantization::kFloor));
    quantization.a *= gain;
    return quantization;
  }

  DEVICE float add_up(const float (&totals)[C::kTiles][2]) {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4, half = member % 2;
#pragma unroll
    for (int tile = 0; tile < C::kTiles; tile++) {
      const float kept = half ? totals[tile][1] : totals[tile][0],
                  sent = half ? totals[tile][0] : totals[tile][1];
      shared.sums[warp][16 * tile + 8 * half + quad][member / 2] =
          kept + __shfl_xor_sync(~0u, sent, 1);
    }
    __syncthreads();
    float sums[2] = {};
    if (threadIdx.x < C::kFeatures) {
#pragma unroll
      for (int i = 0; i < C::kWarps; i++) {
        const Vector<float, 2> pair = shared.sums[i][threadIdx.x];
        sums[0] += pair[0], sums[1] += pair[1];
      }
    }
    return sums[0] + sums[1];
  }
};

template <class C>
struct PlainToken {
  using Stored = StoredValues<C, typename C::Value>;
  const typename C::Value* x;

  DEVICE Stored load(int k) const {
    Stored stored;
    stored.load(x, k);
    return stored;
  }
  DEVICE void observe(const Stored&) {}
  DEVICE void share() {}
  DEVICE float gain() const { return 1.f; }
};
