// The gated delta rule for a prompt, second of three parts: carries the matrix through the chunks
// that chunks.cuh prepared, and leaves the outputs for norm.cuh.
//
// A warp holds 16 rows of one head's matrix in float32 accumulators, and works on its own: every
// product here has those rows on its left. A block's warps only share their loads.
#pragma once
#include "delta/chunks.cuh"

template <class C>
struct DeltaScan {
  using Operands = DeltaOperands<C>;
  using Value = typename C::Value;
  static constexpr int kSquares = C::kKeySize / 16, kBlockRows = C::kThreads / 2;
  static constexpr int kHeadBlocks = C::kValueSize / kBlockRows;

  struct Stage {
    KeyChunk<C> key;
    ValueChunk<C> value;
  };
  struct Shared {
    Stage stages[C::kStages];
  };

  const Operands& operands;
  Shared& shared;
  const int sequence, head, warp_row;
  Square matrix[kSquares];

  DEVICE DeltaScan(const Operands& operands, Shared& shared, u32 block)
      : operands(operands),
        shared(shared),
        sequence(block / kHeadBlocks / C::kValueHeads),
        head(block / kHeadBlocks % C::kValueHeads),
        warp_row(block % kHeadBlocks * kBlockRows + threadIdx.x / 32 * 16) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    const int tokens = operands.lengths[sequence], chunks = ceil_div(tokens, kChunk);
    if (tokens == 0) return;
    const HeadChunk<C>* prepared =
        HeadChunk<C>::first(operands, sequence, head / Operands::kSharing);
    auto load = [&](u32 chunk) {
      Stage& stage = shared.stages[chunk % C::kStages];
      if (chunk < chunks) {
        copy_whole(stage.key, prepared[chunk].key);
        copy_whole(stage.value, prepared[chunk].values[head % Operands::kSharing]);
      }
      commit_copies();
    };
#pragma unroll
    for (int chunk = 0; chunk < C::kStages - 1; chunk++) load(chunk);
    DeltaState<C>& state = operands.record->states[sequence * C::kValueHeads + head];
    if (operands.starts[sequence] > 0) load_matrix(state);

    Value* out = operands.out + u64(sequence) * operands.width * Operands::kValueWidth +
                 head * C::kValueSize + warp_row;
#pragma unroll 1
    for (u32 chunk = 0; chunk < chunks; chunk++, out += kChunk * Operands::kValueWidth) {
      wait_for_copies<C::kStages - 2>();
      __syncthreads();
      load(chunk + C::kStages - 1);
      Square outputs = advance(shared.stages[chunk % C::kStages]);
#pragma unroll
      for (int i = 0; i < 8; i++)
        if (chunk * kChunk + Square::column(i) < tokens)
          store_output(out + Square::column(i) * Operands::kValueWidth + Square::row(i),
                       outputs[i]);
    }
    store_matrix(state);
  }

  template <class T>
  static DEVICE void copy_whole(T& to, const T& from) {
    share_out<sizeof(T) / 16, C::kThreads>([&](u32 piece) {
      copy_async<16>(reinterpret_cast<Words*>(&to) + piece,
                     reinterpret_cast<const Words*>(&from) + piece, 16);
    });
  }

  // The chunk's outputs. All Squares here but the matrix are the warp's rows by the tokens.
  DEVICE Square advance(const Stage& stage) {
    const ValueChunk<C>& value = stage.value;
    Square errors, out;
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
    return out;
  }

  DEVICE void load_matrix(const DeltaState<C>& state) {
#pragma unroll
    for (int square = 0; square < kSquares; square++)
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int row = warp_row + Square::row(i), column = 16 * square + Square::column(i);
        matrix[square][i] =
            state.decay * state.matrix[row][column] + state.change[row] * state.key[column];
      }
  }

  DEVICE void store_matrix(DeltaState<C>& state) {
#pragma unroll
    for (int square = 0; square < kSquares; square++)
#pragma unroll
      for (int i = 0; i < 8; i += 2)
        store_floats(&state.matrix[warp_row + Square::row(i)][16 * square + Square::column(i)],
                     Vector<float, 2>{matrix[square][i], matrix[square][i + 1]});
  }
};
