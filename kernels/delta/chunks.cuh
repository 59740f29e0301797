// The gated delta rule for a prompt, first of three parts: all that does not depend on the matrix,
// for every chunk of 16 tokens at once. scan.cuh then carries the matrix through the chunks.
//
// Within a chunk that starts from S, with g[i] the product of the decays up to token i, and q and k
// of unit length, the changes u (one row a token) solve a triangular system:
//
//   (I + L) u = beta * (v - g * k S'),    L[i][j] = beta[i] * g[i] / g[j] * dot(k[i], k[j]), j < i
//   out = g * q S' + A u,                 A[i][j] = g[i] / g[j] * dot(q[i], k[j]), j <= i
//   S = g[15] * S + (u * g[15] / g)' k
//
// q and k are stored as the convolution gives them, and their lengths go into the other factors.
#pragma once
#include "delta/state.cuh"

constexpr int kChunk = 16;

// These two are laid out in global memory as the scan wants them in shared memory.
template <class C>
struct KeyChunk {
  PaddedTile<typename C::Value, kChunk, C::kKeySize> queries, keys;
};

template <class C>
struct ValueChunk {
  PaddedTile<typename C::Value, kChunk, C::kValueSize> values;
  PaddedTile<typename C::Value, kChunk, kChunk> solver, attention;  // (I + L)^-1 * beta, and A
  float key_factors[kChunk], query_factors[kChunk], factors_to_end[kChunk];
  float decay;
};

// The scratch memory of one key head in one chunk.
template <class C>
struct HeadChunk {
  KeyChunk<C> key;
  ValueChunk<C> values[DeltaOperands<C>::kSharing];

  static DEVICE HeadChunk* first(const DeltaOperands<C>& operands, int sequence, int key_head) {
    const u64 index = sequence * C::kKeyHeads + key_head;
    return static_cast<HeadChunk*>(operands.scratch) + index * ceil_div(operands.width, kChunk);
  }
};

// A block takes one key head in one chunk, with the value heads that share it.
template <class C>
struct DeltaChunks {
  using Operands = DeltaOperands<C>;
  using Value = typename C::Value;
  static constexpr int kKeySize = C::kKeySize, kTaps = C::kTaps, kSharing = Operands::kSharing;
  static constexpr int kTeams = C::kThreads / kChunk;
  static_assert(C::kThreads >= 96);

  struct Shared {
    KeyChunk<C> key;
    float dots[3][kChunk][kChunk + 1];  // k by k, q by k, q by q
  };

  const Operands& operands;
  Shared& shared;
  const int key_head, sequence, first_token;
  int tokens;

  DEVICE DeltaChunks(const Operands& operands, Shared& shared, u32 block)
      : operands(operands),
        shared(shared),
        key_head(block % C::kKeyHeads),
        sequence(block / C::kKeyHeads % operands.batch),
        first_token(block / C::kKeyHeads / operands.batch * kChunk) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    tokens = operands.lengths[sequence] - first_token;
    if (tokens <= 0) return;
    HeadChunk<C>& chunk = HeadChunk<C>::first(operands, sequence, key_head)[first_token / kChunk];
    for (int index = 2 * threadIdx.x; index < 2 * kKeySize + kSharing * C::kValueSize;
         index += 2 * C::kThreads)
      convolve_pair(index, chunk);
    __syncthreads();
    for (int piece = threadIdx.x; piece < sizeof(KeyChunk<C>) / 16; piece += C::kThreads)
      reinterpret_cast<Words*>(&chunk.key)[piece] = reinterpret_cast<Words*>(&shared.key)[piece];
    if (threadIdx.x < 96) multiply(threadIdx.x / 32);
    __syncthreads();
    // Both halves of a warp go through, so the second may repeat the last head.
    for (int first = threadIdx.x / 32 * 2; first < kSharing; first += kTeams) {
      const int index = first + threadIdx.x / kChunk % 2;
      solve(lesser(index, kSharing - 1), chunk, index < kSharing);
    }
  }

  DEVICE u64 row(int token) const { return u64(sequence) * operands.width + first_token + token; }

  DEVICE void convolve_pair(int index, HeadChunk<C>& chunk) {
    const int beyond = greater(index - 2 * kKeySize, 0), sharer = beyond / C::kValueSize;
    const int head = key_head * kSharing + sharer, channel = index - sharer * C::kValueSize;
    const int column = Operands::column(head, channel);
    const DeltaState<C>& state = operands.record->states[sequence * C::kValueHeads + head];
    Vector<float, 2> inputs[kTaps - 1 + kChunk] = {};
    const Value* first = operands.qkv + row(0) * Operands::kWidth + column;
#pragma unroll
    for (int token = 0; token < kChunk; token++)
      inputs[kTaps - 1 + token] =
          load_floats<2>(first + lesser(token, tokens - 1) * Operands::kWidth);
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; tap++) {
      if (first_token > 0)
        inputs[tap] = load_floats<2>(first + (tap + 1 - kTaps) * Operands::kWidth);
      else if (operands.starts[sequence] > 0)
        inputs[tap] = load_floats<2>(state.history[tap] + channel);
    }
    float taps[2 * kTaps];
#pragma unroll
    for (int i = 0; i < 2 * kTaps; i++) taps[i] = to_float(operands.taps[column * kTaps + i]);

    const bool is_value = index >= 2 * kKeySize;
    auto& tile = index < kKeySize ? shared.key.queries : shared.key.keys;
#pragma unroll
    for (int token = 0; token < kChunk; token++) {
      Vector<float, 2> pair = {};
#pragma unroll
      for (int i = 0; i < 2; i++) {
#pragma unroll
        for (int tap = 0; tap < kTaps; tap++)
          pair[i] += taps[i * kTaps + tap] * inputs[token + tap][i];
        pair[i] = silu(pair[i]);
      }
      if (is_value)
        store_floats(chunk.values[sharer].values.rows[token] + beyond % C::kValueSize, pair);
      else store_floats(tile.rows[token] + index % kKeySize, pair);
    }
  }

  DEVICE void multiply(int which) {
    const auto& left = which == 0 ? shared.key.keys : shared.key.queries;
    const auto& right = which == 2 ? shared.key.queries : shared.key.keys;
    Square dots;
#pragma unroll
    for (int column = 0; column < kKeySize; column += 16)
      dots.add_dots(left.fragment(0, column), right.fragment(0, column));
#pragma unroll
    for (int i = 0; i < 8; i++) shared.dots[which][dots.row(i)][dots.column(i)] = dots[i];
  }

  // Half a warp takes a value head. Lane j has token j, and column j of the two matrices. Padding
  // neither decays nor changes the state.
  DEVICE void solve(int sharer, HeadChunk<C>& chunk, bool writes) const {
    const int j = threadIdx.x % kChunk, head = key_head * kSharing + sharer;
    auto of_token = [](float value, int token) {
      return __shfl_sync(~0u, value, (threadIdx.x & kChunk) + token);
    };
    float beta = 0, log_decay = 0;
    if (j < tokens) {
      const u64 index = row(j) * C::kValueHeads + head;
      beta = sigmoid(to_float(operands.b[index]));
      log_decay = DecayRate::of(operands, head).log_decay(to_float(operands.a[index]));
    }
    const float key_gain = rsqrtf(shared.dots[0][j][j] + kUnitLengthEps);
    const float query_gain = rsqrtf((shared.dots[2][j][j] + kUnitLengthEps) * kKeySize);

    // L is a matrix without decays, scaled by g on the left and 1 / g on the right. So is its
    // inverse.
    ValueChunk<C>& out = chunk.values[sharer];
    const float own_decay = __expf(log_decay);
    float solved[kChunk];  // without decays, times the key's gain
    float since_start = 1, since_j = 1;
#pragma unroll
    for (int i = 0; i < kChunk; i++) {
      const float decay = of_token(own_decay, i);
      if (i <= j) since_start *= decay;
      else since_j *= decay;
      float sum = 0;
#pragma unroll
      for (int k = 0; k < i; k++) sum += shared.dots[0][i][k] * solved[k];
      const float rate = of_token(beta * key_gain, i), value = i == j ? beta : -rate * sum;
      solved[i] = value * of_token(key_gain, i);
      const float dot = shared.dots[1][i][j] * of_token(query_gain, i) * key_gain;
      if (!writes) continue;
      store_output(&out.solver.rows[i][j], value * since_j);
      store_output(&out.attention.rows[i][j], i < j ? 0.f : dot * since_j);
    }
    if (!writes) return;
    out.key_factors[j] = since_start * key_gain, out.query_factors[j] = since_start * query_gain;
    out.factors_to_end[j] = since_j * key_gain;
    if (j == kChunk - 1) out.decay = since_start;
  }
};
