// Types and compile-time arithmetic. No kernel includes a CUDA header: slim installs lack them.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
struct Int8 {
  u8 bits;
};

// Registers that move as one vector. Indices must be compile-time constants.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T items[kCount];
  DEVICE T& operator[](int index) { return items[index]; }
  DEVICE const T& operator[](int index) const { return items[index]; }
};
using Words = Vector<u32, 4>;
using Floats = Vector<float, 4>;

// The driver's description of a tensor for Hopper's TMA.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using Choose = typename Choice<kCondition, Then, Else>::Type;

DEVICE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
DEVICE constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }
DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int greater(int a, int b) { return a > b ? a : b; }
DEVICE constexpr int gcd(int a, int b) {
  while (b) {
    const int rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

template <class T>
DEVICE T& at(void* address) {
  return *static_cast<T*>(address);
}
template <class T>
DEVICE const T& at(const void* address) {
  return *static_cast<const T*>(address);
}
