// The gated delta rule for a prompt, second half: carries the state through the chunks that
// chunks.cuh prepared, and applies the gated norm.
//
// A block takes one value head of one sequence. Each warp holds 16 rows of the matrix in float32
// accumulators, and works on its own: every product here has those rows on its left.
#pragma once
#include "delta/chunks.cuh"

template <class C>
struct DeltaScan {
  using Operands = DeltaOperands<C>;
  using State = DeltaState<C>;
  using Value = typename C::Value;
  static constexpr int kValueSize = C::kValueSize, kSquares = C::kKeySize / 16;
  static constexpr int kTokenLanes = kValueSize / 8;  // in the norm
  static_assert(C::kThreads == 2 * kValueSize && 32 % kTokenLanes == 0);

  struct Stage {
    KeyChunk<C> key;
    ValueChunk<C> value;
    PaddedTile<Value, kChunk, kValueSize> z;  // of the chunk before, whose norm comes one turn late
  };
  struct Shared {
    Stage stages[C::kStages];
    PaddedTile<float, kChunk, kValueSize> outputs[2];
  };

  const Operands& operands;
  Shared& shared;
  const int sequence, head, warp_row = threadIdx.x / 32 * 16;
  int tokens, chunks;
  Square matrix[kSquares];

  DEVICE DeltaScan(const Operands& operands, Shared& shared, u32 block)
      : operands(operands),
        shared(shared),
        sequence(block / C::kValueHeads),
        head(block % C::kValueHeads) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    tokens = operands.lengths[sequence], chunks = ceil_div(tokens, kChunk);
    for (int token = chunks * kChunk + norm_token(); token < operands.width; token += kChunk)
      store_floats(operands.out + offset(token) + norm_column(), Vector<float, 8>{});
    if (tokens == 0) return;

    State& state = operands.record->states[sequence * C::kValueHeads + head];
    const bool continues = operands.starts[sequence] > 0;
#pragma unroll
    for (int chunk = 0; chunk < C::kStages - 1; chunk++) load_stage(chunk);
    if (continues) load_matrix(state);
    Vector<float, 8> gains = load_floats<8>(operands.gains + norm_column());
#pragma unroll
    for (int i = 0; i < 8; i++) gains[i] += operands.norm_offset;

#pragma unroll 1
    for (int chunk = 0; chunk <= chunks; chunk++) {
      wait_for_copies<C::kStages - 2>();
      __syncthreads();
      load_stage(chunk + C::kStages - 1);
      const Stage& stage = shared.stages[chunk % C::kStages];
      if (chunk < chunks) advance(stage, shared.outputs[chunk % 2]);
      if (chunk > 0) normalize(chunk - 1, stage, gains);
    }
    store_matrix(state);
    store_history(state, continues);
  }

  static DEVICE int norm_token() { return threadIdx.x / kTokenLanes; }
  static DEVICE int norm_column() { return threadIdx.x % kTokenLanes * 8; }
  DEVICE u64 row(int token) const { return u64(sequence) * operands.width + token; }
  DEVICE u64 offset(int token) const {
    return row(token) * Operands::kValueWidth + head * kValueSize;
  }

  template <class T>
  static DEVICE void copy_whole(T& to, const T& from) {
#pragma unroll
    for (int first = 0; first < sizeof(T) / 16; first += C::kThreads) {
      const int piece = first + threadIdx.x;
      if (piece < sizeof(T) / 16)
        copy_async<16>(reinterpret_cast<Words*>(&to) + piece,
                       reinterpret_cast<const Words*>(&from) + piece, 16);
    }
  }

  DEVICE void load_stage(int chunk) {
    Stage& stage = shared.stages[chunk % C::kStages];
    if (chunk < chunks) {
      const auto& from = HeadChunk<C>::first(operands, sequence, head / Operands::kSharing)[chunk];
      copy_whole(stage.key, from.key);
      copy_whole(stage.value, from.values[head % Operands::kSharing]);
    }
    const int before = (chunk - 1) * kChunk;
    if (chunk > 0 && chunk <= chunks)
      stage.z.template load_async<C::kThreads>(operands.z + offset(before), Operands::kValueWidth,
                                               tokens - before);
    commit_copies();
  }

  DEVICE void advance(const Stage& stage, PaddedTile<float, kChunk, kValueSize>& outputs) {
    const ValueChunk<C>& value = stage.value;
    Square errors, out;  // rows of the matrix by tokens
#pragma unroll
    for (int square = 0; square < kSquares; square++) {
      const Fragment<Value> rows = matrix[square].template fragment<Value>();
      errors.add_dots(rows, stage.key.keys.fragment(0, 16 * square));
      out.add_dots(rows, stage.key.queries.fragment(0, 16 * square));
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int token = Square::column(i);
      const float wanted = to_float(value.values.rows[token][warp_row + Square::row(i)]);
      errors[i] = wanted - errors[i] * value.key_factors[token];
      out[i] *= value.query_factors[token];
    }
    Square changes;
    changes.add_dots(errors.fragment<Value>(), value.solver.fragment(0, 0));
    out.add_dots(changes.fragment<Value>(), value.attention.fragment(0, 0));
#pragma unroll
    for (int i = 0; i < 8; i++) changes[i] *= value.factors_to_end[Square::column(i)];
    const Fragment<Value> lasting = changes.fragment<Value>();
    const float decay = value.decay;
#pragma unroll
    for (int square = 0; square < kSquares; square++) {
#pragma unroll
      for (int i = 0; i < 8; i++) matrix[square][i] *= decay;
      matrix[square].add_dots(lasting, stage.key.keys.transposed(0, 16 * square));
    }
#pragma unroll
    for (int i = 0; i < 8; i++) outputs.rows[Square::column(i)][warp_row + Square::row(i)] = out[i];
  }

  DEVICE void normalize(int chunk, const Stage& next, const Vector<float, 8>& gains) const {
    auto values = load_floats<8>(shared.outputs[chunk % 2].rows[norm_token()] + norm_column());
    const auto z = load_floats<8>(next.z.rows[norm_token()] + norm_column());
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) squares += values[i] * values[i];
    const float gain = rsqrtf(lane_sum<kTokenLanes>(squares) * (1.f / kValueSize) + operands.eps);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] *= gain * gains[i] * silu(z[i]);
    const int token = chunk * kChunk + norm_token();
    if (token < operands.width) store_floats(operands.out + offset(token) + norm_column(), values);
  }

  DEVICE void load_matrix(const State& state) {
#pragma unroll
    for (int square = 0; square < kSquares; square++)
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int row = warp_row + Square::row(i), column = 16 * square + Square::column(i);
        matrix[square][i] =
            state.decay * state.matrix[row][column] + state.change[row] * state.key[column];
      }
  }

  DEVICE void store_matrix(State& state) {
#pragma unroll
    for (int square = 0; square < kSquares; square++)
#pragma unroll
      for (int i = 0; i < 8; i += 2)
        store_floats(&state.matrix[warp_row + Square::row(i)][16 * square + Square::column(i)],
                     Vector<float, 2>{matrix[square][i], matrix[square][i + 1]});
    for (int i = threadIdx.x; i < C::kKeySize; i += C::kThreads) state.key[i] = 0;
    if (threadIdx.x < kValueSize) state.change[threadIdx.x] = 0;
    if (threadIdx.x == 0) state.decay = 1;
  }

  DEVICE void store_history(State& state, bool continues) const {
    for (int channel = threadIdx.x; channel < State::kChannels; channel += C::kThreads)
#pragma unroll
      for (int tap = 0; tap < C::kTaps - 1; tap++) {
        const int token = tokens + tap - (C::kTaps - 1);
        float input = 0;
        if (token >= 0)
          input = to_float(
              operands.qkv[row(token) * Operands::kWidth + Operands::column(head, channel)]);
        else if (continues) input = state.history[tokens + tap][channel];
        state.history[tap][channel] = input;
      }
  }
};
