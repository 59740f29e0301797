// Sampling, first half: a warp finds the best token and the mass of one segment of one row.
#pragma once
#include "sampling/scores.cuh"

template <class C>
struct SampleSegments {
  using Operands = SamplingOperands<C>;
  using Scores = RowScores<C, const SamplingSettings>;
  struct Shared {};

  const Operands& operands;
  const u32 index;
  const Scores row;

  DEVICE SampleSegments(const Operands& operands, Shared&, u32 block)
      : operands(operands),
        index((block * C::kThreads + threadIdx.x) / 32),
        row(operands, index / Operands::kSegments, *operands.settings) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    if (index >= operands.rows * Operands::kSegments) return;
    const int segment = index % Operands::kSegments;
    const auto scores = row.of_segment(segment);
    float top = scores[0];
#pragma unroll
    for (int i = 1; i < Scores::kEach; i++) top = max_or_nan(top, scores[i]);
    int first = 0;
#pragma unroll
    for (int i = Scores::kEach - 1; i >= 0; i--)
      if (scores[i] == top) first = i;
    const u64 best = Ranked::warp_max(Ranked::of(top, row.token(segment, first)));

    float mass = 0;
    if (row.settings.sharpness && !row.settings.top_k) {
#pragma unroll
      for (int i = 0; i < Scores::kEach; i++) mass += row.weight(scores[i], Ranked::score(best));
      mass = lane_sum(mass);
    }
    if (threadIdx.x % 32 == 0) operands.segments[index] = {best, mass};
  }
};
