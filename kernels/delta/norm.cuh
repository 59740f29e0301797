// The gated delta rule for a prompt, last of three parts: the gated norm of the outputs, in place,
// one token to a block. A sequence's first blocks also write what remains of its heads' states,
// which the other two parts were still reading.
#pragma once
#include "delta/state.cuh"

template <class C>
struct DeltaNorm {
  using Operands = DeltaOperands<C>;
  using State = DeltaState<C>;
  using Eight = Vector<float, 8>;
  static constexpr int kHeadLanes = C::kValueSize / 8,
                       kTurns = ceil_div(Operands::kValueWidth, 8 * C::kThreads);
  static_assert(32 % kHeadLanes == 0);
  struct Shared {};

  const Operands& operands;
  const u64 row;
  const int sequence, token;

  DEVICE DeltaNorm(const Operands& operands, Shared&, u32 block)
      : operands(operands),
        row(block),
        sequence(block / operands.width),
        token(block % operands.width) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    const int tokens = operands.lengths[sequence];
    normalize(token < tokens);
    if (tokens == 0) return;
    for (int head = token; head < C::kValueHeads; head += operands.width)
      finish_state(head, tokens);
  }

  // Padding becomes zeros.
  DEVICE void normalize(bool real) const {
    auto column = [](int turn) { return 8 * int(turn * C::kThreads + threadIdx.x); };
    auto* out = operands.out + row * Operands::kValueWidth;
    const Eight gains = load_floats<8>(operands.gains + column(0) % C::kValueSize);
    Vector<typename C::Value, 8> outputs[kTurns] = {}, z[kTurns] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      if (!real || column(turn) >= Operands::kValueWidth) continue;
      outputs[turn] = at<Vector<typename C::Value, 8>>(out + column(turn));
      z[turn] =
          at<Vector<typename C::Value, 8>>(operands.z + row * Operands::kValueWidth + column(turn));
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++) {
      Eight values = to_floats(outputs[turn]);
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 8; i++) squares += values[i] * values[i];
      const float gain =
          rsqrtf(lane_sum<kHeadLanes>(squares) * (1.f / C::kValueSize) + operands.eps);
#pragma unroll
      for (int i = 0; i < 8; i++)
        values[i] *= gain * (operands.norm_offset + gains[i]) * silu(to_float(z[turn][i]));
      if (column(turn) < Operands::kValueWidth) store_floats(out + column(turn), values);
    }
  }

  DEVICE void finish_state(int head, int tokens) const {
    State& state = operands.record->states[sequence * C::kValueHeads + head];
    for (int i = threadIdx.x; i < C::kKeySize; i += C::kThreads) state.key[i] = 0;
    for (int i = threadIdx.x; i < C::kValueSize; i += C::kThreads) state.change[i] = 0;
    if (threadIdx.x == 0) state.decay = 1;

    const auto* inputs = operands.qkv + u64(sequence) * operands.width * Operands::kWidth;
    const bool continues = operands.starts[sequence] > 0;
    for (int channel = threadIdx.x; channel < State::kChannels; channel += C::kThreads) {
      float history[C::kTaps - 1] = {};
#pragma unroll
      for (int tap = 0; tap < C::kTaps - 1; tap++) {
        const long long from = tokens + tap - (C::kTaps - 1);
        if (from >= 0)
          history[tap] =
              to_float(inputs[from * Operands::kWidth + Operands::column(head, channel)]);
        else if (continues) history[tap] = state.history[tokens + tap][channel];
      }
#pragma unroll
      for (int tap = 0; tap < C::kTaps - 1; tap++) state.history[tap][channel] = history[tap];
    }
  }
};
