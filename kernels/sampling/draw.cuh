// Sampling, second half: a block draws one row's token, and a thread owns one segment.
//
// The row is never sorted. Every filter keeps the tokens from some rank up, so together they are
// one `floor`. Top-k finds its own by radix selection, and if few tokens remain each thread takes
// one in place of its segment. Top-p is met by rejection: a token stands if the mass above it is
// below the limit, and otherwise the next draw is among those above it.
#pragma once
#include "sampling/scores.cuh"

// A counter-based generator: SplitMix64, whose outputs seed further streams.
struct RandomStream {
  u64 state;

  DEVICE RandomStream operator[](u64 counter) const {
    u64 bits = state + (counter + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return {bits ^ bits >> 31};
  }

  // Positive and finite, and finest near 0, where races are won.
  DEVICE float exponential() const {
    return -log1pf(-fminf((float(state >> 16) + 0.5f) * 0x1p-48f, 0.99999994f));
  }
};

template <class C>
struct SampleDraw {
  using Operands = SamplingOperands<C>;
  using Scores = RowScores<C, const SamplingSettings&>;  // registers are short
  static constexpr int kWarps = C::kThreads / 32, kBins = 256,
                       kMostListed = lesser(C::kThreads, 256);
  static_assert(C::kThreads >= Operands::kSegments);

  struct Shared {
    alignas(16) u32 bins[kBins];
    // Two of each, used in turn, so that one barrier is enough for a reduction.
    u64 maxima[2][kWarps];
    float sums[2][kWarps];
    u64 found[kMostListed], sorted[kMostListed];
    SamplingSettings settings;
    u32 digit, wanted, counts[2];
  };

  const Operands& operands;
  Shared& shared;
  const u32 index;
  const Scores row;
  const int step, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int reductions = 0;
  Segment own = {};
  bool listed = false;  // whether `own` is one token
  float top;

  DEVICE SampleDraw(const Operands& operands, Shared& shared, u32 block)
      : operands(operands),
        shared(shared),
        index(block),
        row(operands, block, shared.settings),
        step(operands.steps[block]) {
    for (int bin = threadIdx.x; bin < kBins; bin += C::kThreads) shared.bins[bin] = 0;
    if (threadIdx.x < 2) shared.counts[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.settings = *operands.settings;  // read only after a barrier
  }
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    if (segment(lane) < Operands::kSegments)
      own = operands.segments[index * Operands::kSegments + segment(lane)];
    const u64 best = block_max(own.best);
    top = Ranked::score(best);
    const bool finite = top - top == 0;
    const int token = !finite ? -1 : Ranked::token(shared.settings.sharpness ? sample(best) : best);
    __syncthreads();  // all have read the marks
    if (threadIdx.x == 0) record(token);
    for (int ban = threadIdx.x; ban < shared.settings.ban_count; ban += C::kThreads)
      if (shared.settings.bans[ban].steps == step + 1)
        atomicAdd(row.marks + shared.settings.bans[ban].token, -kBanned);
  }

  // Neighbours go to different warps, since likely tokens tend to have low ids.
  DEVICE int segment(int of_lane) const { return of_lane * kWarps + warp; }

  DEVICE u64 sample(u64 best) {
    u64 floor = shared.settings.top_k ? top_k_floor() : 0;
    float mass = own.best ? own.mass * row.weight(Ranked::score(own.best), top) : 0.f;
    if (floor) mass = own_mass(floor);
    const float limit = shared.settings.top_p < 1 ? shared.settings.top_p * block_sum(mass) : 0.f;
    const float least = top - shared.settings.min_p_gap;
    if (least != Scores::none() && u64(Ranked::order(least)) << 32 > floor)
      mass = own_mass(floor = u64(Ranked::order(least)) << 32);

    const RandomStream random = RandomStream{shared.settings.seed}[index][step];
    for (int round = 0;; round++) {
      const u64 drawn = draw(mass, floor, random[round]);
      if (shared.settings.top_p >= 1 || drawn >= best) return drawn;
      mass = own_mass(floor = drawn + 1);
      if (block_sum(mass) < limit) return drawn;
    }
  }

  // The largest weight over exponential noise is a draw in proportion to the weights: first of a
  // segment, then of a token in it.
  DEVICE u64 draw(float mass, u64 floor, RandomStream random) {
    auto entry = [&](float weight, int token) {
      return Ranked::of(weight / random[1][token].exponential(), token);
    };
    u64 winner = 0;
    if (listed) {
      if (mass > 0) winner = entry(mass, Ranked::token(own.best));
    } else {
      const float time = random[0][segment(lane)].exponential();
      const int first =
          Ranked::token(block_max(Ranked::of(mass / time, segment(lane)))) * C::kSegment;
      for (int token = first + threadIdx.x; token < first + C::kSegment; token += C::kThreads) {
        const float score = row.score(row.logit(token), row.mark(token));
        const u64 own_entry = entry(row.weight(score, top), token);
        if (Ranked::of(score, token) >= floor && own_entry > winner) winner = own_entry;
      }
    }
    const int token = Ranked::token(block_max(winner));
    return Ranked::of(row.score(row.logit(token), row.mark(token)), token);
  }

  // Calls visit(owner's lane, scores) for each of the warp's segments that reaches `floor`.
  template <class Visit>
  DEVICE void for_each_segment(u64 floor, Visit visit) const {
    for (u32 left = __ballot_sync(~0u, own.best && own.best >= floor); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      visit(owner, row.of_segment(segment(owner)));
    }
  }

  DEVICE float own_mass(u64 floor) const {
    if (listed) return own.best >= floor ? row.weight(Ranked::score(own.best), top) : 0.f;
    float result = 0;
    for_each_segment(floor, [&](int owner, const auto& scores) {
      float mass = 0;
#pragma unroll
      for (int i = 0; i < Scores::kEach; i++)
        if (Ranked::of(scores[i], row.token(segment(owner), i)) >= floor)
          mass += row.weight(scores[i], top);
      mass = lane_sum(mass);
      if (lane == owner) result = mass;
    });
    return result;
  }

  // Calls visit(ranked) for each of the thread's tokens whose score has at least this order.
  template <class Visit>
  DEVICE void for_each_token(u32 least, Visit visit) const {
    for_each_segment(u64(least) << 32, [&](int owner, const auto& scores) {
#pragma unroll
      for (int i = 0; i < Scores::kEach; i++)
        if (Ranked::order(scores[i]) >= least)
          visit(Ranked::of(scores[i], row.token(segment(owner), i)));
    });
  }

  // Keeps all tokens that tie with the k-th. The k-th best of the segments is a bound to start
  // from.
  DEVICE u64 top_k_floor() {
    const int k = shared.settings.top_k;
    u32 least = k <= Operands::kSegments ? select(2, [&](auto count) { count(own.best); }) : 0;
    if (least <= Ranked::order(Scores::none())) least = Ranked::order(Scores::none()) + 1;
    int count;
#pragma unroll 1
    for (int attempt = 0;; attempt++) {
      for_each_token(least, [&](u64 ranked) {
        const u32 place = atomicAdd(shared.counts + attempt, 1u);
        if (place < kMostListed) shared.found[place] = ranked;
      });
      __syncthreads();
      count = shared.counts[attempt];
      if (count <= kMostListed) break;
      if (attempt || count <= k) return u64(least) << 32;
      least = select(4, [&](auto count) { for_each_token(least, count); });
    }
    // In order, so that sums do not depend on which thread came first.
    if (threadIdx.x < count) {
      int above = 0;
      for (int i = 0; i < count; i++) above += shared.found[i] > shared.found[threadIdx.x];
      shared.sorted[above] = shared.found[threadIdx.x];
    }
    __syncthreads();
    own.best = threadIdx.x < count ? shared.sorted[threadIdx.x] : 0, listed = true;
    return shared.sorted[lesser(k, count) - 1] >> 32 << 32;
  }

  // The first `bytes` bytes of the k-th largest of the scores that `list` passes to its argument.
  template <class List>
  DEVICE u32 select(int bytes, List list) {
    u32 prefix = 0, mask = 0, wanted = shared.settings.top_k;
#pragma unroll 1
    for (int shift = 24; shift >= 32 - 8 * bytes; shift -= 8) {
      list([&](u64 ranked) {
        const u32 number = ranked >> 32;
        if ((number & mask) == prefix) atomicAdd(shared.bins + (number >> shift) % kBins, 1u);
      });
      __syncthreads();
      if (warp == 0) find_digit(wanted);
      __syncthreads();
      prefix |= shared.digit << shift, mask |= u32(kBins - 1) << shift, wanted = shared.wanted;
    }
    return prefix;
  }

  // Finds the bin of the wanted-th largest number and its rank there, and clears the bins.
  DEVICE void find_digit(u32 wanted) {
    using Bins = Vector<u32, kBins / 32>;
    const int first = (31 - lane) * kBins / 32;
    const Bins counts = at<Bins>(shared.bins + first);
    at<Bins>(shared.bins + first) = {};
    u32 total = 0;
#pragma unroll
    for (int i = 0; i < kBins / 32; i++) total += counts[i];
    u32 through = total;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_sync(~0u, through, greater(lane - distance, 0));
      if (lane >= distance) through += earlier;
    }
    u32 above = through - total;
#pragma unroll
    for (int i = kBins / 32 - 1; i >= 0; above += counts[i--])
      if (above < wanted && wanted <= above + counts[i])
        shared.digit = first + i, shared.wanted = wanted - above;
  }

  DEVICE u64 block_max(u64 ranked) {
    u64* maxima = shared.maxima[reductions++ % 2];
    ranked = Ranked::warp_max(ranked);
    if (lane == 0) maxima[warp] = ranked;
    __syncthreads();
    return Ranked::warp_max(lane < kWarps ? maxima[lane] : 0);
  }

  DEVICE float block_sum(float value) {
    float* sums = shared.sums[reductions++ % 2];
    value = lane_sum(value);
    if (lane == 0) sums[warp] = value;
    __syncthreads();
    return lane_sum(lane < kWarps ? sums[lane] : 0.f);
  }

  DEVICE void record(int token) const {
    operands.host_tokens[step % operands.host_slots * operands.rows + index] = token;
    operands.tokens[index] = token;
    operands.steps[index] = step + 1;
    atomicAdd(reinterpret_cast<u64*>(operands.positions + index), 1ull);
    if (!shared.settings.penalizes) return;
    if (token >= 0) atomicAdd(row.marks + token, 1);
    if (!shared.settings.window) return;
    int& place = shared.settings
                     .history[u64(index) * shared.settings.window + step % shared.settings.window];
    if (place >= 0)
      atomicAdd(row.marks + (place & kCountMask), place & kInPrompt ? -kInPrompt : -1);
    place = token;
  }
};
