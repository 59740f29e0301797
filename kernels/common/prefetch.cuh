// Fetching weights into the L2 cache ahead of the wait for the previous kernel.
#pragma once
#include "common/memory.cuh"

DEVICE void prefetch_bytes(const void* first, const void* last) {
  const u64 begin = u64(first) & ~15ull, end = u64(last) & ~15ull;
  if (begin < end) prefetch_to_l2(reinterpret_cast<const void*>(begin), int(end - begin));
}

template <class C>
DEVICE void prefetch_scales(const Weight<C>& weight, int first_feature, int k_begin) {
  const int base = C::kThreads - 1 - threadIdx.x;
  if (C::kPrefetchK > 0 && !C::kMatrixScale && base < C::kBases && k_begin == 0) {
    const typename C::Scale* scales = weight.row_scales(base, first_feature);
    prefetch_bytes(scales,
                   scales + lesser(C::kFeatures, weight.features - first_feature) * C::kGroups);
  }
}

// Starts the first kPrefetchK inputs of a block's weights on their way to the L2 cache while the
// previous kernel still runs. Unlike an early load, this stays right if that kernel writes them.
template <class C>
DEVICE void prefetch_weights(const Weight<C>& weight, int first_feature, int k_begin, int k_end) {
  constexpr int kShare = ceil_div(C::kFeatures, C::kSplitK);
  if constexpr (C::kPrefetchK * C::kSplitK >= C::kIn) {
    // Each request takes some 100 cycles, so the ranks split the rows, which lie back to back.
    const int first = first_feature + cluster_rank<C::kSplitK>() * kShare;
    const int features =
        lesser(kShare, lesser(first_feature + C::kFeatures, weight.features) - first);
    if (threadIdx.x < C::kBases && features > 0) {
      const u8* codes = weight.row_codes(threadIdx.x, first);
      prefetch_bytes(codes, codes + features * C::kRowBytes);
    }
  } else if constexpr (C::kPrefetchK > 0) {
    share_out<C::kBases * C::kFeatures, C::kThreads>([&](u32 index) {
      const u8* codes =
          weight.row_codes(index / C::kFeatures, first_feature + index % C::kFeatures);
      prefetch_bytes(codes + k_begin / 4, codes + lesser(k_begin + C::kPrefetchK, k_end) / 4);
    });
  }
  prefetch_scales(weight, first_feature, k_begin);
}
