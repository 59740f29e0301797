// The product of one token with one-base layers, with a decoder's work around it folded in:
//
//   y = W * H(signs * norm(x));   out = y,   out = gate(y of layer 0) * y of layer 1,   or out +=
//   y.
//
// A block takes half of an SM, so that the next kernel's block can fill its rings of weights while
// this one computes. Every block repeats the prologue, which costs less than a launch would.
#pragma once
#include "common/epilogue.cuh"
#include "gemv/stream_ring.cuh"
#include "gemv/stream_token.cuh"

// A float layer of a few features, which takes the token after the norm and before the rotation.
template <class C>
struct SideLayer {
  const typename C::Value* weight;
  typename C::Value* out;
  int features;
};

template <class C>
struct StreamOperands {
  TokenOperands<C> token;
  StreamLayer<C> layers[C::kLayers];
  int strips_each, longer_blocks;  // see Strips
  SideLayer<C> sides[2];
};

template <class C>
struct StreamGemv {
  using Token = StreamToken<C>;
  using Ring = StreamRing<C>;

  struct Shared {
    typename Ring::Shared ring;
    typename Token::Shared token;
    float sums[C::kMostTiles][C::kWarpsK][16];
    float side_sums[greater(C::kSideRows, 1)][C::kWarpsK];
  };

  Shared& shared;
  const StreamOperands<C>& operands;
  const u32 block, blocks;
  // The shuffle shows the compiler that all lanes agree, which spares it registers and branches.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const bool writes_token = C::kWarpsN == 1 || warp < C::kWarpsK;
  const Strips<C> strips{operands.layers, int(block), operands.strips_each, operands.longer_blocks};
  Ring ring{shared.ring, strips, warp};
  Token token{shared.token, operands.token, warp};
  Vector<typename C::Value, 16> side_weights = {};
  // Each thread finishes one row.
  const bool has_row = threadIdx.x < 8 * strips.count;
  StoredTerms<C> terms = {};
  typename C::Output* out = nullptr;
  float factor = 1;

  DEVICE void open() {
    ring.open();
    __syncthreads();
  }

  // Reads all but the input and the residual. The small loads go first, so as not to queue.
  DEVICE void load_weights() {
    if (writes_token) token.load_constants(0);
    if (C::kSideRows > 0 && writes_token) load_side(0, 0);
    const auto [layer, feature] = strips.place(has_row ? threadIdx.x : 0);
    terms.load(layer.weight, feature);
    out = layer.out + feature, factor = layer.factor;
    ring.fill();
    if (writes_token) token.prepare();
  }

  DEVICE void load_input() {
    if (writes_token) token.load(0);
  }

  DEVICE void run() {
    float before = 0;
    if constexpr (C::kAccumulate)
      if (has_row) before = *out;
    if constexpr (Token::kScansFirst) token.scan();
#pragma unroll 1
    for (int pass = 0; pass < C::kPasses; pass++) {
      const int k_tile = pass * C::kWarpsK + warp % C::kWarpsK;
      if (C::kKTiles % C::kWarpsK && k_tile >= C::kKTiles) break;
      if (writes_token) {
        if (pass > 0) token.prepare();
        if constexpr (C::kSideRows > 0) multiply_sides(pass);
        token.write(pass);
      }
      if (pass == 0) {
        if (!C::kScaleLast) ring.await_oldest();  // for the scales, which all warps read
        if (!C::kScaleLast || C::kWarpsN > 1) __syncthreads();
      }
      __syncwarp();
      typename Token::Planes planes;
      const float unit = token.read(planes);
#pragma unroll 1
      for (int tile = warp / C::kWarpsK; tile < strips.tiles(); tile += C::kWarpsN) {
        Words codes[4];
        ring.take(codes);
        add_up(multiply(codes, planes, tile, k_tile), unit, tile, pass);
      }
    }
    __syncthreads();

    if (C::kSideRows > 0 && threadIdx.x >= C::kThreads - C::kSideRows) store_side();
    if (4 * warp >= strips.count) return;
    const FeatureTerms last = terms.times(1.f);
    float result = has_row ? (row_sum() * token.gain() * last.factor + last.bias) * factor : 0.f;
    if constexpr (C::kGated) result = gated<C::kGate>(result, __shfl_xor_sync(~0u, result, 8));
    if (has_row && !(C::kGated && threadIdx.x & 8))
      store_output(out, C::kAccumulate ? before + result : result);
  }

 private:
  using Sums = Vector<float, 2>;  // of rows quad and quad + 8

  // A lane has the counts of planes 2 * member and the next of each digit. Their common factor,
  // 4^member, comes later. The top plane is the sign.
  DEVICE float weigh(const int (&counts)[C::kDigits][4], int strip) const {
    int sum = 0;
#pragma unroll
    for (int digit = 0; digit < C::kDigits; digit++) {
      const int odd = digit + 1 == C::kDigits && lane % 4 == 3 ? -2 : 2;
      sum += counts[digit][2 * strip] * (1 << 8 * digit);
      sum += counts[digit][2 * strip + 1] * (odd * (1 << 8 * digit));
    }
    return sum;
  }

  DEVICE Sums multiply(const Words (&codes)[4], const typename Token::Planes& planes, int tile,
                       int k_tile) const {
    constexpr int kParts = C::kScaleLast ? 1 : C::kGroup % 512 ? 4 : 1;  // that differ in scale
    const auto* scales = shared.ring.scales + (16 * tile + lane / 4) * C::kGroups;
    Vector<typename C::Scale, 4> factors[2];
#pragma unroll
    for (int strip = 0; strip < 2 * !C::kScaleLast; strip++, scales += 8 * C::kGroups) {
      if constexpr (C::kGroup == 128 && C::kGroups % 4 == 0) {
        factors[strip] = at<Vector<typename C::Scale, 4>>(scales + 4 * k_tile);
      } else {  // groups past the end repeat the last one, and meet zeros
#pragma unroll
        for (int part = 0; part < kParts; part++)
          factors[strip][part] =
              scales[lesser(u32(512 * k_tile + 128 * part) / C::kGroup, C::kGroups - 1)];
      }
    }
    Sums sums = {};
#pragma unroll
    for (int part = 0; part < kParts; part++) {
      int counts[C::kDigits][4] = {};
#pragma unroll
      for (int i = part; i < 4; i += kParts) {
#pragma unroll
        for (int digit = 0; digit < C::kDigits; digit++)
          count_common_bits(counts[digit], codes[i], planes[digit][2 * i],
                            planes[digit][2 * i + 1]);
      }
#pragma unroll
      for (int strip = 0; strip < 2; strip++)
        sums[strip] = C::kScaleLast
                          ? weigh(counts, strip)
                          : fmaf(weigh(counts, strip), to_float(factors[strip][part]), sums[strip]);
    }
    return sums;
  }

  DEVICE void add_up(const Sums& sums, float unit, int tile, int pass) {
    const int strip = lane % 2;
    const float place = 1 << lane % 4 * 2;
    const float kept = (strip ? sums[1] : sums[0]) * place,
                sent = (strip ? sums[0] : sums[1]) * place;
    float total = kept + __shfl_xor_sync(~0u, sent, 1);
    total = (total + __shfl_xor_sync(~0u, total, 2)) * unit;
    float& sum = shared.sums[tile][warp % C::kWarpsK][8 * strip + lane / 4];
    if (lane % 4 < 2) sum = pass ? sum + total : total;
  }

  DEVICE float row_sum() const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < C::kWarpsK; i++)
      sums[i % 2] += shared.sums[threadIdx.x / 16][i][threadIdx.x % 16];
    return sums[0] + sums[1];
  }

  struct SidePlace {
    const SideLayer<C>& side;
    int feature;  // may lie past the last
  };

  // The last blocks have the fewest strips, so they take the side layers' rows first.
  DEVICE SidePlace side_place(int index) const {
    const int row = (index + 1) * blocks - 1 - block, first_rows = operands.sides[0].features;
    return {operands.sides[row >= first_rows], row >= first_rows ? row - first_rows : row};
  }

  DEVICE void load_side(int index, int pass) {
    const auto [side, feature] = side_place(index);
    side_weights = {};
    if (feature < side.features && token.input(pass) < C::kIn)
      side_weights = at<decltype(side_weights)>(side.weight + feature * C::kIn + token.input(pass));
  }

  DEVICE void multiply_sides(int pass) {
#pragma unroll 1
    for (int index = 0; index < C::kSideRows; index++) {
      if (index + pass > 0) load_side(index, pass);
      const float sum = lane_sum(token.unrotated_dot(to_floats(side_weights)));
      float& total = shared.side_sums[index][warp];
      if (lane == 0) total = pass ? total + sum : sum;
    }
  }

  DEVICE void store_side() {
    const int index = C::kThreads - 1 - threadIdx.x;
    const auto [side, feature] = side_place(index);
    if (feature >= side.features) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < C::kWarpsK; i++) sum += shared.side_sums[index][i];
    store_output(side.out + feature, sum * token.norm_gain());
  }
};
