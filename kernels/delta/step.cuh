// The gated delta rule for one new token, from the convolution to the gated norm. A cluster takes
// one value head of one sequence, and each of its blocks holds some rows of the matrix in
// registers.
//
// All traffic to the matrix happens before the inputs are ready. After that two products with it
// are enough, since (decay * S + outer(change, k)) q = decay * S q + change * dot(k, q).
#pragma once
#include "decoder/exchange.cuh"
#include "delta/state.cuh"

template <class C>
struct DeltaStep {
  using Operands = DeltaOperands<C>;
  using State = DeltaState<C>;
  static constexpr int kKeySize = C::kKeySize, kTaps = C::kTaps, kRanks = C::kClusterSize;
  static constexpr int kBlockRows = C::kValueSize / kRanks, kWarps = C::kThreads / 32;
  // A row of the matrix is spread over kLanes lanes, in fours.
  static constexpr int kLanes = gcd(kKeySize / 4, 8), kFours = kKeySize / 4 / kLanes;
  static constexpr int kAtOnce = C::kThreads / kLanes, kRows = kBlockRows / kAtOnce;
  static constexpr int kChannels = 2 * kKeySize + kBlockRows;  // q, k and the block's share of v
  static constexpr int kTurns = ceil_div(kChannels, C::kThreads);
  static_assert(kBlockRows % kAtOnce == 0 && kRows <= kLanes);

  struct Shared {
    alignas(16) float channels[kChannels];
    Floats squares[kRanks * kWarps];
    ClusterExchange<kRanks> exchange;
  };

  const Operands& operands;
  Shared& shared;
  const int rank, index, head;  // the index counts the heads of all sequences
  State& state;
  Floats matrix[kRows][kFours];
  const typename C::Value* sources[kTurns];
  float older_terms[kTurns], newest_taps[kTurns], gain;
  DecayRate decay_rate;

  static DEVICE int block_row(int i) { return i * kAtOnce + threadIdx.x / kLanes; }
  static DEVICE int column(int four) { return 4 * (four * kLanes + threadIdx.x % kLanes); }
  DEVICE int row(int i) const { return rank * kBlockRows + block_row(i); }
  // The first kRows lanes of a row's team finish one row each.
  static DEVICE bool finishes() { return threadIdx.x % kLanes < kRows; }
  DEVICE int own_row() const { return row(threadIdx.x % kRows); }

  // Threads past the block's last channel repeat it.
  static DEVICE int slot(int turn) { return turn * C::kThreads + threadIdx.x; }
  DEVICE int channel(int turn) const {
    const int own = lesser(slot(turn), kChannels - 1);
    return own < 2 * kKeySize ? own : own + rank * kBlockRows;
  }
  DEVICE bool keeps_history(int turn) const {
    return slot(turn) < 2 * kKeySize ? rank == 0 : slot(turn) < kChannels;
  }

  DEVICE DeltaStep(const Operands& operands, Shared& shared, u32 block)
      : operands(operands),
        shared(shared),
        rank(block % kRanks),
        index(block / kRanks),
        head(index % C::kValueHeads),
        state(operands.record->states[index]) {
    float changes[kRows], history[kTurns][kTaps - 1];
    Floats keys[kFours];
    const float decay = state.decay;
#pragma unroll
    for (int four = 0; four < kFours; four++) keys[four] = at<Floats>(state.key + column(four));
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      changes[i] = state.change[row(i)];
#pragma unroll
      for (int four = 0; four < kFours; four++)
        matrix[i][four] = at<Floats>(state.matrix[row(i)] + column(four));
    }
    prefetch_next(operands.record);
    gain = operands.norm_offset + to_float(operands.gains[own_row()]);
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      const int column = Operands::column(head, channel(turn));
      const auto* taps = operands.taps + column * kTaps;
      older_terms[turn] = 0, newest_taps[turn] = to_float(taps[kTaps - 1]);
#pragma unroll
      for (int tap = 0; tap < kTaps - 1; tap++) {
        history[turn][tap] = state.history[tap][channel(turn)];
        older_terms[turn] += to_float(taps[tap]) * history[turn][tap];
      }
      sources[turn] = operands.qkv + index / C::kValueHeads * Operands::kWidth + column;
      pin(sources[turn]);
    }
    decay_rate = DecayRate::of(operands, head);

#pragma unroll
    for (int i = 0; i < kRows; i++)
#pragma unroll
      for (int four = 0; four < kFours; four++) {
        Floats& values = matrix[i][four];
#pragma unroll
        for (int j = 0; j < 4; j++) values[j] = decay * values[j] + changes[i] * keys[four][j];
        at<Floats>(state.matrix[row(i)] + column(four)) = values;
      }
#pragma unroll
    for (float& terms : older_terms) pin(terms);
    // From here on no block of the cluster reads the old state.
    shared.exchange.open(kRanks * kWarps);
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++)
#pragma unroll
      for (int tap = 1; tap < kTaps - 1; tap++)
        if (keeps_history(turn)) state.history[tap - 1][channel(turn)] = history[turn][tap];
  }

  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    float inputs[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) inputs[turn] = to_float(*sources[turn]);
    const int place = index * C::kValueSize + own_row();
    const float b = to_float(operands.b[index]), a = to_float(operands.a[index]);
    const float z = to_float(operands.z[place]);
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      const float value = silu(older_terms[turn] + newest_taps[turn] * inputs[turn]);
      if (slot(turn) < kChannels) shared.channels[slot(turn)] = value;
      if (keeps_history(turn)) state.history[kTaps - 2][channel(turn)] = inputs[turn];
      if (rank == 0 && slot(turn) / kKeySize == 1) state.key[slot(turn) - kKeySize] = value;
    }
    const float decay = __expf(decay_rate.log_decay(a));
    __syncthreads();
    const float output = read_and_update(sigmoid(b), decay);

    const Floats squares = {lane_sum(finishes() ? output * output : 0.f)};
    if (threadIdx.x % 32 < kRanks)
      shared.exchange.send(threadIdx.x % 32, shared.squares[rank * kWarps + threadIdx.x / 32],
                           squares);
    if (rank == 0 && threadIdx.x == 0) state.decay = decay;
    const float gated = output * gain * silu(z);
    shared.exchange.wait();
    float sum = 0;
#pragma unroll
    for (const Floats& each : shared.squares) sum += each[0];
    if (finishes())
      store_output(operands.out + place,
                   gated * rsqrtf(sum * (1.f / C::kValueSize) + operands.eps));
  }

  // The output of the lane's own row.
  DEVICE float read_and_update(float beta, float decay) {
    float query_squares = 0, key_squares = 0, overlap = 0, by_query[kRows] = {}, by_key[kRows] = {};
#pragma unroll
    for (int four = 0; four < kFours; four++) {
      const Floats query = at<Floats>(shared.channels + column(four));
      const Floats key = at<Floats>(shared.channels + kKeySize + column(four));
#pragma unroll
      for (int j = 0; j < 4; j++) {
        query_squares += query[j] * query[j], key_squares += key[j] * key[j];
        overlap += query[j] * key[j];
#pragma unroll
        for (int i = 0; i < kRows; i++)
          by_query[i] += matrix[i][four][j] * query[j], by_key[i] += matrix[i][four][j] * key[j];
      }
    }
    const float key_gain = rsqrtf(lane_sum<kLanes>(key_squares) + kUnitLengthEps);
    const float query_gain = rsqrtf((lane_sum<kLanes>(query_squares) + kUnitLengthEps) * kKeySize);
    float recalled = 0, read = 0;
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const float key_sum = lane_sum<kLanes>(by_key[i]), query_sum = lane_sum<kLanes>(by_query[i]);
      if (threadIdx.x % kRows == i) recalled = key_sum, read = query_sum;
    }
    const float value = shared.channels[2 * kKeySize + block_row(threadIdx.x % kRows)];
    const float change = key_gain * beta * (value - decay * key_gain * recalled);
    if (finishes()) state.change[own_row()] = change;
    return query_gain * (decay * read + change * lane_sum<kLanes>(overlap));
  }
};
