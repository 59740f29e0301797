// The gated delta rule for one new token, from the convolution to the gated norm. A block takes one
// value head of one sequence, and holds its matrix in registers.
//
// All traffic to the matrix happens before the inputs are ready. After that two products with it
// are enough, since (decay * S + outer(change, k)) q = decay * S q + change * dot(k, q).
#pragma once
#include "delta/state.cuh"

template <class C>
struct DeltaStep {
  using Operands = DeltaOperands<C>;
  using State = DeltaState<C>;
  static constexpr int kKeySize = C::kKeySize, kValueSize = C::kValueSize, kTaps = C::kTaps;
  // A row of the matrix is spread over kLanes lanes, in fours.
  static constexpr int kLanes = gcd(kKeySize / 4, 8), kFours = kKeySize / 4 / kLanes;
  static constexpr int kAtOnce = C::kThreads / kLanes, kRows = kValueSize / kAtOnce;
  static constexpr int kChannelTurns = ceil_div(State::kChannels, C::kThreads);
  static_assert(kValueSize % kAtOnce == 0 && kValueSize <= C::kThreads);

  struct Shared {
    alignas(16) float channels[State::kChannels];
    float outputs[kValueSize];
    float squares[C::kThreads / 32];
  };

  const Operands& operands;
  Shared& shared;
  const int sequence, head;
  State& state;
  Floats matrix[kRows][kFours];
  float older_terms[kChannelTurns], newest_taps[kChannelTurns], gain;
  DecayRate decay_rate;

  static DEVICE int row(int index) { return index * kAtOnce + threadIdx.x / kLanes; }
  static DEVICE int column(int four) { return 4 * (four * kLanes + threadIdx.x % kLanes); }
  static DEVICE int channel(int turn) { return turn * C::kThreads + threadIdx.x; }

  DEVICE DeltaStep(const Operands& operands, Shared& shared, u32 block)
      : operands(operands),
        shared(shared),
        sequence(block / C::kValueHeads),
        head(block % C::kValueHeads),
        state((*operands.states)[block]) {
    float changes[kRows], history[kChannelTurns][kTaps - 1];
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
    decay_rate = DecayRate::of(operands, head);
    gain = operands.norm_offset + to_float(operands.gains[threadIdx.x % kValueSize]);
#pragma unroll
    for (int turn = 0; turn < kChannelTurns; turn++) {
      const int own = lesser(channel(turn), State::kChannels - 1);
      const auto* taps = operands.taps + Operands::column(head, own) * kTaps;
      older_terms[turn] = 0, newest_taps[turn] = to_float(taps[kTaps - 1]);
      if (channel(turn) >= State::kChannels) continue;
#pragma unroll
      for (int tap = 0; tap < kTaps - 1; tap++)
        older_terms[turn] += to_float(taps[tap]) * (history[turn][tap] = state.history[tap][own]);
    }

#pragma unroll
    for (int turn = 0; turn < kChannelTurns; turn++)
#pragma unroll
      for (int tap = 1; tap < kTaps - 1; tap++)
        if (channel(turn) < State::kChannels)
          state.history[tap - 1][channel(turn)] = history[turn][tap];
#pragma unroll
    for (int i = 0; i < kRows; i++)
#pragma unroll
      for (int four = 0; four < kFours; four++) {
        Floats& values = matrix[i][four];
#pragma unroll
        for (int j = 0; j < 4; j++) values[j] = decay * values[j] + changes[i] * keys[four][j];
        at<Floats>(state.matrix[row(i)] + column(four)) = values;
      }
  }

  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    const int index = sequence * C::kValueHeads + head;
    const auto b = operands.b[index], a = operands.a[index];
    const auto z = operands.z[index * kValueSize + threadIdx.x % kValueSize];
    convolve();
    const float beta = sigmoid(to_float(b)), decay = __expf(decay_rate.log_decay(to_float(a)));
    __syncthreads();
    const float squares = read_and_update(beta, decay);
    if (threadIdx.x % 32 == 0) shared.squares[threadIdx.x / 32] = squares;
    __syncthreads();
    if (threadIdx.x >= kValueSize) return;
    float sum = 0;
#pragma unroll
    for (float each : shared.squares) sum += each;
    const float normed =
        shared.outputs[threadIdx.x] * rsqrtf(sum * (1.f / kValueSize) + operands.eps);
    store_output(operands.out + index * kValueSize + threadIdx.x,
                 normed * gain * silu(to_float(z)));
  }

  DEVICE void convolve() {
    float inputs[kChannelTurns];
#pragma unroll
    for (int turn = 0; turn < kChannelTurns; turn++) {
      const int own = Operands::column(head, lesser(channel(turn), State::kChannels - 1));
      inputs[turn] = to_float(operands.qkv[sequence * Operands::kWidth + own]);
    }
#pragma unroll
    for (int turn = 0; turn < kChannelTurns; turn++) {
      if (channel(turn) >= State::kChannels) continue;
      shared.channels[channel(turn)] = silu(older_terms[turn] + newest_taps[turn] * inputs[turn]);
      state.history[kTaps - 2][channel(turn)] = inputs[turn];
    }
  }

  // Leaves the outputs in shared memory, and returns the sum of the warp's squares.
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
    overlap = lane_sum<kLanes>(overlap);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const float value = shared.channels[2 * kKeySize + row(i)];
      const float change =
          key_gain * beta * (value - decay * key_gain * lane_sum<kLanes>(by_key[i]));
      const float output = query_gain * (decay * lane_sum<kLanes>(by_query[i]) + change * overlap);
      squares += output * output;
      if (threadIdx.x % kLanes == 0) state.change[row(i)] = change, shared.outputs[row(i)] = output;
    }
    for (int i = threadIdx.x; i < kKeySize; i += C::kThreads)
      state.key[i] = shared.channels[kKeySize + i];
    if (threadIdx.x == 0) state.decay = decay;
#pragma unroll
    for (int distance = kLanes; distance < 32; distance *= 2)
      squares += __shfl_xor_sync(~0u, squares, distance);
    return squares;
  }
};
