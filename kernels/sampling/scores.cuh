// What the two sampling kernels share. A row of logits is cut into segments of kSegment tokens:
// segments.cuh sums each up, and draw.cuh looks again only at those that can still matter.
//
// A config has Logit, kVocabulary, kSegment and kThreads.
#pragma once
#include "decoder/math.cuh"

// A token's mark is 0 unless its logit is changed. The low bits count it among the new tokens.
constexpr int kBanned = 1 << 30, kInPrompt = 1 << 29, kCountMask = kInPrompt - 1;

struct Ban {
  int token, steps;
};

// In device memory, so that one captured graph serves every request.
struct SamplingSettings {
  u64 seed;
  // [rows][window]: a ring of the tokens that penalties see, with kInPrompt on those of the prompt,
  // and -1 where nothing is to be undone when the place is taken
  int* history;
  const Ban* bans;
  float sharpness;  // log2(e) / temperature, or 0 for greedy
  float top_p;
  float min_p_gap;  // how far below the best score min-p cuts
  float repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, window, ban_count, penalizes;
  float repetition_inverse;
};

// A score and its token as one number. Higher scores are larger, and of equal ones the lower token.
struct Ranked {
  static DEVICE u32 order(float score) {
    const u32 bits = __float_as_uint(score + 0.f);  // -0 becomes 0
    return score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  }
  static DEVICE u64 of(float score, u32 token) { return u64(order(score)) << 32 | ~token; }
  static DEVICE int token(u64 ranked) { return ~u32(ranked); }
  static DEVICE float score(u64 ranked) {
    const u32 bits = ranked >> 32;
    return __uint_as_float(bits >> 31 ? bits << 1 >> 1 : ~bits);
  }

  static DEVICE u64 warp_max(u64 ranked) {
    const u32 high = __reduce_max_sync(~0u, u32(ranked >> 32));
    return u64(high) << 32 | __reduce_max_sync(~0u, ranked >> 32 == high ? u32(ranked) : 0);
  }
};

struct alignas(16) Segment {
  u64 best;
  float mass;  // the sum of its weights, where that of the best is 1
};

template <class C>
struct SamplingOperands {
  static constexpr int kSegments = ceil_div(C::kVocabulary, C::kSegment);

  const typename C::Logit* logits;  // [rows][kVocabulary]
  int* marks;                       // likewise
  Segment* segments;                // [rows][kSegments]
  const SamplingSettings* settings;
  int* steps;  // how many tokens each row has drawn
  long long *tokens, *positions;
  long long* host_tokens;  // [host_slots][rows]: a ring in pinned memory
  int rows, host_slots;
};

// One row's logits after penalties and bans. Settings is a copy of the settings, or a reference.
template <class C, class Settings>
struct RowScores {
  static constexpr int kEach = C::kSegment / 32;
  Settings settings;
  const typename C::Logit* logits;
  int* marks;

  DEVICE RowScores(const SamplingOperands<C>& operands, u64 row, Settings settings)
      : settings(settings),
        logits(operands.logits + row * C::kVocabulary),
        marks(operands.marks + row * C::kVocabulary) {}

  static DEVICE float none() { return __uint_as_float(0xFF800000); }
  static DEVICE int token(int segment, int index) {
    return segment * C::kSegment + 32 * index + threadIdx.x % 32;
  }

  DEVICE int mark(int token) const {
    const bool any = settings.penalizes || settings.ban_count;
    return any && token < C::kVocabulary ? marks[token] : 0;
  }
  DEVICE float logit(int token) const {
    return token < C::kVocabulary ? to_float(logits[token]) : none();
  }

  DEVICE float score(float logit, int mark) const {
    if (mark == 0) return logit;
    if (mark & kBanned) return none();
    const int count = mark & kCountMask;
    const float factor = logit < 0 ? settings.repetition_penalty : settings.repetition_inverse;
    // Rounded as written, since both kernels must get the very same number.
    const float penalty = __fadd_rn(__fmul_rn(settings.frequency_penalty, count),
                                    count ? settings.presence_penalty : 0.f);
    return __fadd_rn(__fmul_rn(logit, factor), -penalty);
  }

  // The lane's share of a segment.
  DEVICE Vector<float, kEach> of_segment(int segment) const {
    Vector<float, kEach> scores;
    int marked[kEach], any = 0;
#pragma unroll
    for (int i = 0; i < kEach; i++) scores[i] = logit(token(segment, i));
#pragma unroll
    for (int i = 0; i < kEach; i++) any |= marked[i] = mark(token(segment, i));
    if (any) {
#pragma unroll
      for (int i = 0; i < kEach; i++) scores[i] = score(scores[i], marked[i]);
    }
    return scores;
  }

  DEVICE float weight(float score, float top) const {
    return score == none() ? 0.f : fast_exp2((score - top) * settings.sharpness);
  }
};
