// What the kernels of the gated delta rule share. For each token and value head, in float32:
//
//   q, k, v = silu(convolution of the latest kTaps inputs);  q and k get unit length
//   S *= decay;   S += outer(beta * (v - S k), k);   out = rms_norm(S q / sqrt(kKeySize)) * silu(z)
//
// A config has Value, kKeyHeads, kValueHeads, kKeySize, kValueSize, kTaps, kThreads, and the types
// of the weights: Tap, ALog, DtBias and Gain.
#pragma once
#include "common/epilogue.cuh"
#include "decoder/fragments.cuh"

constexpr float kUnitLengthEps = 1e-6f;

// One value head of one sequence. All zeros is the start of a sequence.
template <class C>
struct alignas(16) DeltaState {
  static constexpr int kChannels = 2 * C::kKeySize + C::kValueSize;  // of q, k and v

  // S is decay * matrix + outer(change, key): a step leaves its update to the next one, which makes
  // it while waiting for its inputs.
  float matrix[C::kValueSize][C::kKeySize];
  float key[C::kKeySize], change[C::kValueSize];
  // The inputs before the next one. Heads that share q and k each keep a copy, so none must wait.
  float history[C::kTaps - 1][kChannels];
  float decay;
};

// Lies in device memory, so that the states can move under a captured graph.
template <class C>
struct DeltaRecord {
  DeltaState<C>* states;  // [sequences][kValueHeads]
};

template <class C>
struct DeltaOperands {
  using Value = typename C::Value;
  static constexpr int kSharing = C::kValueHeads / C::kKeyHeads;
  static constexpr int kKeyWidth = C::kKeyHeads * C::kKeySize;
  static constexpr int kValueWidth = C::kValueHeads * C::kValueSize;
  static constexpr int kWidth = 2 * kKeyWidth + kValueWidth;

  const Value *qkv, *z;  // [rows][kWidth] and [rows][kValueWidth]
  const Value *b, *a;    // [rows][kValueHeads]
  Value* out;            // like z
  const DeltaRecord<C>* record;
  const long long *starts, *lengths;  // of each sequence's part of a prompt
  void* scratch;
  const typename C::Tap* taps;  // [kWidth][kTaps], the newest last
  const typename C::ALog* a_log;
  const typename C::DtBias* dt_bias;
  const typename C::Gain* gains;  // [kValueSize]
  float eps, norm_offset;
  int batch, width;  // rows = batch * width

  // Where in a row of qkv one of DeltaState's channels lies.
  static DEVICE int column(int head, int channel) {
    if (channel >= 2 * C::kKeySize)
      return 2 * kKeyWidth + head * C::kValueSize + channel - 2 * C::kKeySize;
    return channel / C::kKeySize * kKeyWidth + head / kSharing * C::kKeySize +
           channel % C::kKeySize;
  }
};

// A head's weights that turn `a` into the logarithm of the decay.
struct DecayRate {
  float rate, bias;

  template <class C>
  static DEVICE DecayRate of(const DeltaOperands<C>& operands, int head) {
    return {-expf(to_float(operands.a_log[head])), to_float(operands.dt_bias[head])};
  }

  DEVICE float log_decay(float a) const {
    const float x = a + bias;
    return rate * (x > 20.f ? x : log1pf(expf(x)));
  }
};

DEVICE float silu(float value) { return value * sigmoid(value); }
