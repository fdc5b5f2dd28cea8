// CUDA's device language, as far as TVM's generated source uses it, for a C++ compiler.
#include <math.h>
#include <stdlib.h>

#include <utility>

#include "standin.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define blockIdx standin_place.block
#define threadIdx standin_place.thread
#define gridDim standin_place.grid
#define blockDim standin_place.block_size
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

using uchar = unsigned char;

// CUDA's own overloads, so that the same calls are ambiguous or promoted.
#define MIN_MAX(Result, A, B)                                                    \
  static inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
  static inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define INTEGER_MIN_MAX(T)                    \
  MIN_MAX(T, T, T)                            \
  MIN_MAX(unsigned T, unsigned T, unsigned T) \
  MIN_MAX(unsigned T, T, unsigned T)          \
  MIN_MAX(unsigned T, unsigned T, T)
INTEGER_MIN_MAX(int)
INTEGER_MIN_MAX(long)
INTEGER_MIN_MAX(long long)
static inline float min(float a, float b) { return fminf(a, b); }
static inline float max(float a, float b) { return fmaxf(a, b); }
static inline double min(double a, double b) { return fmin(a, b); }
static inline double max(double a, double b) { return fmax(a, b); }

#define __expf expf
#define __logf logf
#define __powf powf
#define __sinf sinf
#define __cosf cosf
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }

// 16-bit floats are stored as such, and computed through float.
struct half {
  _Float16 value;
  half() = default;
  template <class T>
  half(T x) : value((_Float16)(double)x) {}
  operator float() const { return value; }
};
struct nv_bfloat16 {
  uint16_t bits;
  nv_bfloat16() = default;
  template <class T>
  nv_bfloat16(T x) {
    float wide = x;
    uint32_t word = __builtin_bit_cast(uint32_t, wide);
    bits = wide != wide ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, (uint32_t)bits << 16); }
};
#define NARROW_OPERATOR(T, sign) \
  static inline T operator sign(T a, T b) { return T((float)a sign (float)b); }
#define NARROW_FUNCTION(T, name, wide) \
  static inline T name(T a) { return T(wide((float)a)); }
#define NARROW_FLOAT(T)                                                                         \
  NARROW_OPERATOR(T, +) NARROW_OPERATOR(T, -) NARROW_OPERATOR(T, *) NARROW_OPERATOR(T, /)       \
  NARROW_FUNCTION(T, hexp, expf) NARROW_FUNCTION(T, hlog, logf) NARROW_FUNCTION(T, herf, erff)  \
  NARROW_FUNCTION(T, hsqrt, sqrtf) NARROW_FUNCTION(T, hrsqrt, rsqrtf)                           \
  NARROW_FUNCTION(T, htanh, tanhf) NARROW_FUNCTION(T, __habs, fabsf)                            \
  NARROW_FUNCTION(T, hfloor, floorf) NARROW_FUNCTION(T, hceil, ceilf)                           \
  NARROW_FUNCTION(T, htrunc, truncf) NARROW_FUNCTION(T, hrint, rintf)                           \
  NARROW_FUNCTION(T, hsin, sinf) NARROW_FUNCTION(T, hcos, cosf)                                 \
  static inline T min(T a, T b) { return a < b ? a : b; }                                       \
  static inline T max(T a, T b) { return a > b ? a : b; }                                       \
  static inline T hpow(T a, T b) { return T(powf(a, b)); }
NARROW_FLOAT(half)
NARROW_FLOAT(nv_bfloat16)
#define __float2half_rn(x) half(x)
#define __float2bfloat16_rn(x) nv_bfloat16(x)

// Threads that work together. One runs at a time, so an atomic is a plain update.
static inline void __syncthreads() { standin_barrier(0); }
static inline int __syncthreads_count(int vote) { return standin_barrier(vote != 0); }
static inline int lane() { return (threadIdx.x + threadIdx.y * blockDim.x) % 32; }
template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  if (~mask) standin_fault("a shuffle leaves out some lanes");
  union {
    uint64_t word;
    T own;
  } both{};
  both.own = value;
  both.word = standin_shuffle(both.word, source);
  return both.own;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, lane() ^ distance);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, lane() < distance ? lane() : lane() - distance);
}
static inline long long atomicMin(long long* place, long long value) {
  return std::exchange(*place, min(*place, value));
}

// On a GPU, a promise that is false gives a wrong load.
static inline void* promised_alignment(const void* pointer, size_t alignment) {
  if ((uintptr_t)pointer % alignment) standin_fault("a pointer is not aligned as promised");
  return (void*)pointer;
}
#define __builtin_assume_aligned promised_alignment

template <auto kernel, class... Arguments, size_t... places>
UNCHECKED void call(void (*)(Arguments...), void** arguments, std::index_sequence<places...>) {
  kernel(*(Arguments*)arguments[places]...);
}
template <auto kernel, class... Arguments>
UNCHECKED void run(void** arguments) {
  call<kernel>(kernel, arguments, std::index_sequence_for<Arguments...>());
}
template <class... Arguments>
constexpr int sizes[] = {sizeof(Arguments)..., 0};
template <auto kernel, class... Arguments>
constexpr KernelInfo describe(void (*)(Arguments...), bool cooperates, bool flushes) {
  return {run<kernel, Arguments...>, sizeof...(Arguments), sizes<Arguments...>, cooperates, flushes};
}
#define KERNEL(name, cooperates, flushes) \
  extern "C" const KernelInfo info_##name = describe<name>(name, cooperates, flushes);
