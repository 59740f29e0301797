// From 2-bit codes to tensor-core operands, at about one integer instruction a weight.
//
// Stored codes are 00, 01 and 10 for 0, +1 and -1. With -1 recoded as 11, a code that is moved to
// the top of a number, with zeros below it, already is the weight times a power of two:
//
//            top bits    int8    float16 and bfloat16
//     0        00          0       0
//    +1        01        +64      +2
//    -1        11        -64      -2
//
// The shifts are written as multiplications, which run on another pipeline than the masks.
#pragma once
#include "common/ptx.cuh"

// What turns a sum of products with such operands into a sum of products with -1, 0 and +1.
template <class Operand>
constexpr float kCodeUnit = kSame<Operand, Int8> ? 1.f / 64 : 1.f / 2;

DEVICE u32 recode(u32 word) { return word | (word >> 1 & 0x55555555); }

// Weights index, index + 4, index + 8 and index + 12 of a recoded word, as four int8.
DEVICE u32 pick_bytes(u32 recoded, int index) { return recoded * (64u >> 2 * index) & 0xC0C0C0C0; }

// Weights index and index + 8 of a recoded word, as two 16-bit floats.
DEVICE u32 pick_halves(u32 recoded, int index) {
  return recoded * (16384u >> 2 * index) & 0xC000C000;
}

// Eight weights of a recoded word, in both half words. The lower copy is one weight ahead, so one
// shift brings two neighbours to the two tops.
DEVICE u32 spread(u32 recoded, int half) {
  return __byte_perm(recoded << 2, recoded, half ? 0x7632 : 0x5410);
}

// Weights 2 * index and 2 * index + 1 of a spread word, as two 16-bit floats.
DEVICE u32 pick_pair(u32 spread_word, int index) {
  return spread_word * (4096u >> 4 * index) & 0xC000C000;
}
