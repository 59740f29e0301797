// The GEMM for one base on Hopper, with codes and tokens both arriving asynchronously.
//
// A block owns kFeatures x kTokens outputs. The inputs are split among the kSplitK blocks of a
// cluster, and in each among kParts sets of warpgroups, each with a producer warp and a ring of
// tokens of its own. Wgmmas are issued in batches of kBatchK inputs.
//
// Group scales take one of two roads. With kFold they are folded into 16-bit weights. Otherwise a
// batch is summed apart, in int32 for int8, and its scale multiplies those sums, which is exact.
#pragma once
#include "common/prefetch.cuh"
#include "gemm/code_ring.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/token_ring.cuh"

template <class Config>
struct GemmAsyncTraits : GemmTraits<Config> {
  using Base = GemmTraits<Config>;
  static constexpr bool kScaleSums = !Config::kScaleLast && !Config::kFold;
  using BatchSums = typename Base::Accumulators;
  using Sum = Choose<kScaleSums, float, typename Base::Sum>;
  using Accumulators = Sum[1][Config::kTokens / 2];

  static constexpr int kConsumerWarps = Base::kWarps * Config::kParts;
  static constexpr int kThreads = 32 * (kConsumerWarps + Config::kProducerWarps);
  static constexpr int kStageK = Config::kStageSteps * Base::kStepK;
  static_assert(kSlotK % kStageK == 0 && kStageK % Config::kBatchK == 0);
  static_assert(Config::kScaleLast || Config::kGroup % Config::kBatchK == 0);
};

template <class C>
struct GemmAsync {
  using Partials = PartialSums<C::kSplitK, C::kParts, C::kWarps * C::kEights, C::kTiles>;
  using Registers = RegisterSplit<C, C::kConsumerWarps, C::kProducerWarps>;
  static constexpr bool kSplit = C::kSplitK * C::kParts > 1;
  static constexpr int kBatches = C::kPartK / C::kBatchK, kSlotBatches = kSlotK / C::kBatchK;

  struct Shared {
    alignas(16) u8 tokens[C::kParts][C::kStages * C::kStageBytes];
    alignas(16) typename CodeRing<C>::Slots codes[C::kConsumerWarps];
    TokenTerms<C> token_terms[C::kConsumerWarps];
    alignas(16) u8 partials[kSplit ? sizeof(Partials) : 16];
    typename TokenRing<C>::Barriers barriers[C::kParts];
    typename CodeRing<C>::Barriers code_barriers[C::kConsumerWarps];
  };

  // Each thread calls await_inputs(is_consumer) before it reads the input, and without kEarly
  // before it reads the weights.
  template <class Await>
  DEVICE static void run(const Operands<C>& operands, const TensorMap& map,
                         const TensorMap& codes_map, Shared& shared, Schedule<C> schedule,
                         Await await_inputs) {
    const int warp = warp_index(), producer = warp - C::kConsumerWarps;
    const int part = (producer < 0 ? warp / C::kWarps : producer) % C::kParts;
    const int rank_k = cluster_rank<C::kSplitK>() * C::kParts * C::kPartK;
    const int k_begin = rank_k + part * C::kPartK;
    const bool produces = producer == part && threadIdx.x % 32 == 0;
    Tile tile = schedule.tile();
    if (tile.first_token == 0)
      prefetch_weights(operands.weight, tile.first_feature, rank_k,
                       lesser(rank_k + C::kParts * C::kPartK, C::kIn));
    if (producer < 0) CodeRing<C>::open(shared.code_barriers[warp], codes_map);
    TokenRing<C> tokens(shared.tokens[part], shared.barriers[part], map, produces);
    Partials& partials = at<Partials>(shared.partials);
    partials.open();

    if (producer >= 0) {
      Registers::become_producer();
      await_inputs(false);
      if (produces) {
        do tokens.produce(schedule.tile().first_token, k_begin, C::kPartK);
        while (schedule.advance());
      }
      partials.await_opening();
    } else {
      Registers::become_consumer();
      const int warp_feature = warp % C::kWarps * 16;
      CodeRing<C> codes(operands.weight, codes_map, shared.codes[warp], shared.code_barriers[warp]);
      codes.aim(tile.first_feature + warp_feature, k_begin);
      if (C::kEarly) codes.fill();
      await_inputs(true);
      if (!C::kEarly) codes.fill();
      for (bool more = true; more;) {
        Epilogue<C> epilogue(operands, shared.token_terms[warp], tile, warp % C::kWarps);
        epilogue.start_loading(schedule.out_rows);
        Mainloop mainloop{codes, tokens};
        mainloop.run();
        epilogue.finish_loading();
        if ((more = schedule.advance())) {
          tile = schedule.tile();
          codes.aim(tile.first_feature + warp_feature, k_begin);
          codes.fill();
        }
        mainloop.finish();
        epilogue.write(mainloop.sums, partials, part);
      }
    }
  }

 private:
  // While batch b runs on the tensor cores, batch b + 1 is dequantized and batch b + 2 is read.
  struct Mainloop {
    CodeRing<C>& codes;
    TokenRing<C>& tokens;
    typename C::Accumulators sums = {};
    typename C::BatchSums batch_sums;
    CodeBatch<C> batch;
    typename CodeBatch<C>::Fragments fragments[2];
    float scales[2][2];

    DEVICE void run() {
      if constexpr (!C::kScaleSums) pin_all(sums);
      codes.read(batch, 0);
      prepare(0);
#pragma unroll 1
      for (int slot = 0; slot < kBatches / kSlotBatches; slot++) multiply<kSlotBatches>();
      multiply<kBatches % kSlotBatches>();
    }

    DEVICE void finish() {
      if constexpr (!C::kScaleSums) tokens.end(sums);
    }

   private:
    DEVICE void prepare(int index) {
      batch.dequantize(fragments[index % 2]);
      // Without the pins that work sinks below the wait, or in among the next wgmmas.
#pragma unroll
      for (int i = 0; i < sizeof(fragments[0]) / 4; i++) pin(fragments[index % 2][i / 4][i % 4]);
#pragma unroll
      for (int row = 0; row < 2; row++)
        if constexpr (C::kScaleSums) scales[index % 2][row] = __uint_as_float(batch.scales[row]);
      codes.read(batch, index % kSlotBatches + 1);
    }

    template <int kCount>
    DEVICE void multiply() {
#pragma unroll
      for (int index = 0; index < kCount; index++) {
        const int k = index * C::kBatchK % C::kStageK;
        const bool ends_stage = k + C::kBatchK == C::kStageK || index == kCount - 1;
        if (k == 0) tokens.await_stage();
        if constexpr (!C::kScaleSums) {
          issue(sums, index, k);
          tokens.retire(k == 0, ends_stage);
          prepare(index + 1);
        } else {
          issue(batch_sums, index, k);
          prepare(index + 1);
          tokens.drain(ends_stage);
          add_scaled(scales[index % 2]);
        }
      }
    }

    // `k` counts from the start of the stage.
    template <class Sums>
    DEVICE void issue(Sums& into, int index, int k) {
      constexpr int kSize = sizeof(typename C::Operand), kCount = C::kBatchK * kSize / 32;
      const u64 stage = wgmma_tile(tokens.stage_address(), 1024);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kCount; i++) {
        const int byte = k * kSize + 32 * i;
        const u64 b = stage + (byte / kStepBytes * C::kTileBytes + byte % kStepBytes) / 16;
        wgmma<typename C::Mma>(into[0], fragments[index % 2][i], b, i > 0 || !C::kScaleSums);
      }
      wgmma_commit();
    }

    DEVICE void add_scaled(const float (&by_row)[2]) {
      pin_all(batch_sums);
#pragma unroll
      for (int i = 0; i < C::kTokens / 2; i++)
        sums[0][i] = fmaf(float(batch_sums[0][i]), by_row[i / 2 % 2], sums[0][i]);
    }
  };
};
