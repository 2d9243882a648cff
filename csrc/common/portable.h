// Qualifiers and storage types for code that every back end reads: C++14 with Metal's address spaces.
#pragma once

#if defined(__METAL_VERSION__)
// Masks are infinite and kernels test for NaN, whatever PYTORCH_MPS_FAST_MATH says. A product is fused with a sum only
// within one expression, so that rounded_product() rounds.
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(on)
#elif defined(__FAST_MATH__) || __METAL_FAST_MATH__
#error "before Metal 3.2 a source cannot turn fast maths off: unset PYTORCH_MPS_FAST_MATH"
#else
#pragma clang fp contract(on)
#endif
#include <metal_stdlib>
#define BT_FN inline __attribute__((always_inline))
#define BT_GLOBAL device
#define BT_SHARED threadgroup
#define BT_CONSTANT constant
#define BT_LOCAL thread
#define BT_CONST static constant constexpr const
#define BT_TABLE static constant const
#define BT_UNROLL _Pragma("clang loop unroll(full)")
#define BT_REAL(literal) literal##f
#else
#include <cstdint>
#if defined(__CUDACC__)
#define BT_FN __device__ __forceinline__
#define BT_UNROLL _Pragma("unroll")
#define BT_TABLE static __device__ const
#else
// Always inlined, so that the linker never sees a copy that was built for one instruction set. Two kinds of unit
// compile much faster without that. x86's baseline has copies that run anywhere. And in a unit that defines
// BT_FLATTENED, all code is reached from a function marked BT_FLATTEN, into which GCC inlines everything in one step.
// Forced inlining would have it optimise the same code again at each level of nested calls.
#if defined(BT_PORTABLE) || (defined(BT_FLATTENED) && !defined(__clang__))
#define BT_INLINE
#else
#define BT_INLINE __attribute__((always_inline))
#endif
#if defined(BT_PORTABLE)
#define BT_FLATTEN
#else
#define BT_FLATTEN __attribute__((flatten))
#endif
#define BT_FN inline BT_INLINE
#define BT_UNROLL
#define BT_TABLE inline constexpr
#endif
#define BT_GLOBAL
#define BT_SHARED
#define BT_CONSTANT const
#define BT_LOCAL
#define BT_CONST static constexpr
#define BT_REAL(literal) literal
#endif

#define BT_UNUSED __attribute__((unused))

namespace bt {

#if defined(__METAL_VERSION__)
typedef long i64;
typedef unsigned long u64;
#else
typedef std::int64_t i64;
typedef std::uint64_t u64;
#endif
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

// Half types are storage only: arithmetic is float32.
enum class f16 : u16 {};
enum class bf16 : u16 {};

template <typename T>
BT_FN constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
BT_FN constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T, typename U>
BT_FN constexpr T ceil_div(T n, U step) {
  return (n + T(step) - 1) / T(step);
}

template <typename T, typename U>
BT_FN constexpr T round_up(T n, U step) {
  return ceil_div(n, step) * T(step);
}

// Of a non-negative number by a positive one. 32 bits divide several times faster, and GPUs divide 64 in software.
BT_FN i64 fast_div(i64 a, i64 b) { return (a | b) >> 32 ? a / b : i64(u32(a) / u32(b)); }

// Of any number by a positive one.
BT_FN i64 floor_div(i64 a, i64 b) { return a < 0 ? -fast_div(b - 1 - a, b) : fast_div(a, b); }
BT_FN i64 signed_ceil_div(i64 a, i64 b) { return floor_div(a + b - 1, b); }

}  // namespace bt
