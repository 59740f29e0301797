// A float head is screened: an int8 copy gives each logit to within a bound, and only those that
// may then be among the `keep` largest are computed from the head itself.
//
//   |w . x - copy . x| <= ||w - copy|| * ||x||
//
// copy_head.cu makes the copy, bound_logits.cu bounds the logits and exact_logits.cu finishes them.
#pragma once
#include "gemv/int8_gemv.cuh"

template <class C>
struct ScreenOperands {
  const typename C::Value* head;
  Weight<C> copy;
  float* errors;  // of each row of the copy: the bound for an x of length 1
  const typename C::Value* x;
  const int* keep;   // 0 counts as 1
  const int* marks;  // [tokens, features] or null; where not 0, a logit is exact and not counted
  float* uppers;     // [tokens, features]
  float* lowers;     // [tokens, kShares]: for each share of the features, the largest lower bound
  typename C::Value* logits;
  int tokens;
};
