// How the GEMV turns 256 inputs of its one token, a K tile, into int8 B operands.
//
// Weights dequantize to int8 in half the instructions that 16-bit floats take, and one token leaves
// seven of the eight columns of B idle. So a float token is written as 31-bit fixed point, scaled
// to the K tile's largest value, and its four bytes ride in four columns. That keeps all of a
// bfloat16 value down to 2^-22 of the largest, and the products are summed without quantization.
//
//   column       0 1 2 3       4 5 6 7
//   holds        the digits    the same digits
//   lanes with   members 0, 1  members 2, 3     where scales differ along a row; else all
//
// With that split, a lane's two sums cover only the inputs of its own pair, and so of one group.
#pragma once
#include "common/quantize.cuh"

// A lane's eight inputs of a K tile: numbers 4i + j of the 16 that face one word of codes, for all
// four i and two j. They fill two registers of the layout that pick_bytes asks for.
struct LaneValues {
  float values[2][4];

  DEVICE static int first_input() { return threadIdx.x % 32 / 2 * 16 + threadIdx.x % 2 * 2; }

  // As float bits, which order like the magnitudes, with NaN on top.
  DEVICE u32 largest() const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) result = max_or_nan(result, fabsf(values[i % 2][i / 2]));
    return __float_as_uint(result);
  }
};

// Those inputs as they are stored, so that nothing waits for the load before it must.
template <class C, class T>
struct StoredValues {
  Vector<T, 2> pairs[4];

  // `k` is the first input of the K tile.
  DEVICE void load(const T* x, int k) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int input = k + LaneValues::first_input() + 4 * i;
      pairs[i] = {};
      if constexpr (C::kIn % 2) {  // a token after the first may start between two pairs
        if (input < C::kIn) pairs[i][0] = x[input];
        if (input + 1 < C::kIn) pairs[i][1] = x[input + 1];
      } else if (C::kIn % kTileK == 0 || input < C::kIn) {
        pairs[i] = at<Vector<T, 2>>(x + input);
      }
    }
  }

  DEVICE LaneValues values() const {
    LaneValues result;
#pragma unroll
    for (int i = 0; i < 8; i++) result.values[i % 2][i / 2] = to_float(pairs[i / 2][i % 2]);
    return result;
  }
};

// One warp's K tile in shared memory.
template <class C>
struct KTileInputs {
  Words words[C::kDigits]
             [4 * 4 + 4];  // by a lane's word of codes, then by member; 4 spread the banks

  DEVICE void write_quantized(const LaneValues& lane, const Quantization& quantization) {
    auto bytes = [&](const float (&x)[4]) { return quantization.as_bytes(x[0], x[1], x[2], x[3]); };
    place(0) = {bytes(lane.values[0]), bytes(lane.values[1])};
  }

  // Returns what one unit of this lane's sums is worth.
  DEVICE float write_digits(const LaneValues& lane) {
    const u32 exponent = greater(__reduce_max_sync(~0u, lane.largest()) >> 23, 30);
    const float to_fixed = __uint_as_float((283 - exponent) << 23);  // the largest lands below 2^30
    Vector<u32, 2> digits[4];
#pragma unroll
    for (int j = 0; j < 2; j++) {
      // Adding 128 to the lower bytes here and taking it off each below leaves signed digits.
      u32 fixed[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        fixed[i] = __float2int_rn(fmaf(lane.values[j][i], to_fixed, 0x808080));
#pragma unroll
      for (int digit = 0; digit < 4; digit++) {
        const u32 half = digit / 2 ? 0x7362 : 0x5140;
        digits[digit][j] =
            __byte_perm(__byte_perm(fixed[0], fixed[1], half),
                        __byte_perm(fixed[2], fixed[3], half), digit % 2 ? 0x7632 : 0x5410) ^
            (digit < 3 ? 0x80808080 : 0);
      }
    }
#pragma unroll
    for (int digit = 0; digit < C::kDigits; digit++) place(digit) = digits[digit];
    const u32 unit = (exponent - 29 + threadIdx.x % 2 * 16) << 23;
    return __uint_as_float(exponent == 255 ? 0x7FFFFFFF : unit);
  }

  // The B operands that face each of a lane's four words of codes.
  DEVICE void read(Words (&operands)[4]) const {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
#pragma unroll
    for (int word = 0; word < 4; word++) {
      operands[word] = {};
      if (C::kGroups == 1 || quad / 4 == member / 2)
        operands[word] = words[quad % C::kDigits][4 * word + member];
    }
  }

 private:
  DEVICE Vector<u32, 2>& place(int digit) {
    const int index = threadIdx.x % 32 / 2;  // of the word of codes in the K tile
    const int member = C::kParts == 1 ? index / 4 : index / 8 * 2 + index / 2 % 2;
    const int word = C::kParts == 1 ? index % 4 : index / 4 % 2 * 2 + index % 2;
    return at<Vector<u32, 2>>(&words[digit][4 * word + member][threadIdx.x % 2 * 2]);
  }
};
