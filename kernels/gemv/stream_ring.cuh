// The weights' way to the streaming GEMV: each warp has cp.async fill a ring of its own.
//
// Features are dealt out to the blocks in strips of 8, and two strips make an N tile. A K tile has
// 512 inputs, and a slot of a ring holds the codes of one N tile and one K tile. In each pass over
// the block's features, kWarpsK warps take a K tile each, and kWarpsN such sets share the N tiles.
#pragma once
#include "common/layer.cuh"
#include "common/prefetch.cuh"
#include "decoder/math.cuh"

template <class Config>
struct StreamTraits : Config {
  static constexpr int kWarps = Config::kWarpsK * Config::kWarpsN, kThreads = 32 * kWarps;
  static constexpr int kKTiles = ceil_div(Config::kIn, 512);
  static constexpr int kPasses = ceil_div(kKTiles, Config::kWarpsK);
  static constexpr int kDigits = Config::kInt8 ? 1 : 2;
  static constexpr bool kGated = Config::kGate != kNoGate;
  static_assert(Config::kBases == 1 && Config::kIn % 64 == 0);
  static_assert(Config::kScaleLast || Config::kGroup % 128 == 0);
  static_assert(kPasses == 1 || Config::kWarpsN == 1);
  static_assert(16 * Config::kMostTiles <= kThreads && (!kGated || Config::kLayers == 2));
};

template <class C>
struct StreamLayer {
  Weight<C> weight;
  typename C::Output* out;
  float factor;  // on the output
  int first_strip;
};

// The strips of one block. With a gate they alternate between the gate layer and the up layer.
template <class C>
struct Strips {
  struct Place {
    const StreamLayer<C>& layer;
    int feature;
  };

  const StreamLayer<C>* layers;
  int first, count;

  // Each block has `each` strips or pairs of them, and the first `longer` have one more.
  DEVICE Strips(const StreamLayer<C>* layers, int block, int each, int longer)
      : layers(layers),
        first((block * each + lesser(block, longer)) << C::kGated),
        count((each + (block < longer)) << C::kGated) {}

  DEVICE int tiles() const { return u32(count + 1) / 2; }

  // Of one of the block's rows.
  DEVICE Place place(u32 row) const {
    const u32 strip = first + row / 8;
    if constexpr (C::kGated) return {layers[strip % 2], int(strip / 2 * 8 + row % 8)};
    int index = 0;
#pragma unroll
    for (int i = 1; i < C::kLayers; i++) index += strip >= layers[i].first_strip;
    return {layers[index], int((strip - layers[index].first_strip) * 8 + row % 8)};
  }

  DEVICE const u8* codes(u32 strip) const {
    const auto [layer, feature] = place(8 * strip);
    return layer.weight.codes + u64(feature) * C::kRowBytes;
  }

  DEVICE const typename C::Scale* scales(u32 strip) const {
    const auto [layer, feature] = place(8 * strip);
    return layer.weight.scales + u64(feature) * C::kGroups;
  }
};

template <class C>
struct StreamRing {
  using Scale = typename C::Scale;
  static constexpr int kSlotBytes = 16 * 128;

  struct Shared {
    alignas(128) u8 slots[C::kWarps][C::kSlots][kSlotBytes];
    alignas(16) Scale scales[C::kScaleLast ? 8 : 16 * C::kMostTiles * C::kGroups];
    Vector<const u8*, 2> strip_codes[C::kMostTiles];
  };

  Shared& shared;
  const Strips<C> strips;
  const int warp, lane = threadIdx.x % 32;
  int tile = warp / C::kWarpsK, k_tile = warp % C::kWarpsK;  // of the next fetch
  u32 slot = 0;

  // A block barrier must follow.
  DEVICE void open() {
    if (threadIdx.x < 2 * strips.tiles())  // a missing strip repeats the last
      shared.strip_codes[threadIdx.x / 2][threadIdx.x % 2] =
          strips.codes(lesser(threadIdx.x, strips.count - 1));
  }

  // Sends the first strips to the L2 cache. Unlike `fill`, this stays right if the previous kernel
  // is writing them.
  DEVICE void prefetch(int count) const {
    const int strip = lane / 2 * C::kWarps + warp;
    if (strip >= lesser(count, strips.count)) return;
    if (lane % 2 == 0) prefetch_to_l2(strips.codes(strip), 8 * C::kRowBytes);
    else if (!C::kScaleLast) prefetch_to_l2(strips.scales(strip), 8 * C::kGroups * sizeof(Scale));
  }

  // All the block's scales come with the first slots.
  DEVICE void fill() {
    if constexpr (!C::kScaleLast) {
      constexpr int kPieces = 8 * C::kGroups * sizeof(Scale) / 16;
#pragma unroll 1
      for (int strip = warp; strip < strips.count; strip += C::kWarps) {
        const Words* from = reinterpret_cast<const Words*>(strips.scales(strip));
        Words* to = reinterpret_cast<Words*>(shared.scales) + strip * kPieces;
#pragma unroll 1
        for (int piece = lane; piece < kPieces; piece += 32)
          copy_async<16>(to + piece, from + piece, 16);
      }
    }
#pragma unroll 1
    for (int i = 0; i < C::kSlots; i++) fetch();
  }

  DEVICE void await_oldest() const { wait_for_copies<C::kSlots - 1>(); }

  // The A operands of the oldest slot, one for each 128 inputs. The slot is then filled again.
  DEVICE void take(Words (&codes)[4]) {
    await_oldest();
    __syncwarp();
    const u32 offset = lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
    for (int i = 0; i < 4; i++)
      codes[i] = load_four_matrices(shared.slots[warp][slot] + (offset ^ 32 * i));
    __syncwarp();
    fetch();
  }

 private:
  // A row's pieces of 16 bytes are swizzled by its number, which keeps ldmatrix in different banks.
  DEVICE void fetch() {
    if (tile < strips.tiles() && k_tile < C::kKTiles) {
      const u32 row = lane / 8, piece = lane % 8, byte = 128 * k_tile + 16 * piece;
      const bool inside = C::kRowBytes % 128 == 0 || byte < C::kRowBytes;
      const u32 to = 128 * row + 16 * (piece ^ row), from = row * C::kRowBytes + byte * inside;
      const Vector<const u8*, 2> firsts = shared.strip_codes[tile];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (i >= 2 && !C::kGated && 2 * tile + 1 == strips.count) break;
        copy_async<16>(shared.slots[warp][slot] + 512 * i + (to ^ i % 2 * 64),
                       firsts[i / 2] + from + i % 2 * 4 * C::kRowBytes, 16);
      }
      tile += C::kWarpsN;
      if (C::kPasses > 1 && tile == strips.tiles()) tile = 0, k_tile += C::kWarpsK;
    }
    commit_copies();
    slot = slot + 1 == C::kSlots ? 0 : slot + 1;
  }
};
