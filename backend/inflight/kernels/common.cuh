// Number types, vector access and reductions. No CUDA header is needed, so NVRTC alone can compile every kernel.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float FP8_MAX = 448.0f;
constexpr float MIN_SCALE = 1e-12f;
constexpr float LOG2E = 1.4426950408889634f;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A kernel that is launched `early` may start before the one ahead of it has ended. Every block of it must then wait
// before it touches what earlier kernels use, so that a kernel's end still implies the end of all before it.
INLINE void await_kernel_ahead() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The first call of a kernel that has nothing to do before it waits.
INLINE void take_turn() {
  let_next_kernel_start();
  await_kernel_ahead();
}

// Rounds to nearest even and saturates, for cards without the FP8 conversion instruction.
INLINE u32 e4m3_in_software(float x) {
  const u32 sign = (__float_as_uint(x) >> 24) & 0x80;
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), FP8_MAX);
  if (magnitude < 0.015625f) return sign | __float2int_rn(magnitude * 512.0f);
  const u32 bits = __float_as_uint(magnitude);
  return sign | (((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3));
}

// Two values as T, `low` in the low bits. 8-bit types fill the low half of the result.
template <class T> INLINE u32 pack2(float low, float high) {
  u32 packed;
  if constexpr (same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  } else if constexpr (same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  } else if constexpr (same<T, i8>) {
    packed = (__float2int_rn(low) & 0xff) | (__float2int_rn(high) & 0xff) << 8;
  } else {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    packed = pair;
#else
    packed = e4m3_in_software(low) | e4m3_in_software(high) << 8;
#endif
  }
  return packed;
}

INLINE float to_float(float x) { return x; }
INLINE float to_float(i8 x) { return x; }
INLINE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float to_float(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
INLINE float to_float(e4m3 x) {
  return to_float(f16{u16((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)}) * 256.0f;
}

template <class T> INLINE T from_float(float x) {
  if constexpr (same<T, float>) return x;
  else if constexpr (same<T, i8>) return i8(__float2int_rn(x));
  else return T{decltype(T::bits)(pack2<T>(x, 0.0f))};
}

// N neighbours that move in as few accesses as their size allows. N is a power of two.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T at[N];
  INLINE float operator[](int i) const { return to_float(at[i]); }
};

template <int N, class T> INLINE Vec<T, N> load(const T* from) { return *reinterpret_cast<const Vec<T, N>*>(from); }

template <int N, class T> INLINE void store(T* to, const float (&values)[N]) {
  if constexpr (sizeof(T) == 2 && N >= 2) {
    Vec<u32, N / 2> packed;
    UNROLL for (int i = 0; i < N / 2; ++i) packed.at[i] = pack2<T>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Vec<u32, N / 2>*>(to) = packed;
  } else if constexpr (sizeof(T) == 1 && N >= 4) {
    Vec<u32, N / 4> packed;
    UNROLL for (int i = 0; i < N / 4; ++i)
      packed.at[i] = pack2<T>(values[4 * i], values[4 * i + 1]) | pack2<T>(values[4 * i + 2], values[4 * i + 3]) << 16;
    *reinterpret_cast<Vec<u32, N / 4>*>(to) = packed;
  } else {
    Vec<T, N> converted;
    UNROLL for (int i = 0; i < N; ++i) converted.at[i] = from_float<T>(values[i]);
    *reinterpret_cast<Vec<T, N>*>(to) = converted;
  }
}

// A matrix with its scales and bias still to be applied: `Scaled` in ops/types.py. Null pointers are left out.
template <class Data, class Bias> struct Scaled {
  const Data* row;
  float row_scale;
  const float* col_scale;
  const Bias* bias;

  INLINE Scaled(const Data* data, const float* row_scales, const float* col_scale, const Bias* bias, int token, int width)
      : row(data + i64(token) * width), row_scale(row_scales ? row_scales[token] : 1.0f), col_scale(col_scale), bias(bias) {}

  // `raw` is load<N>(row + column). Loading is left to the caller, who can have several loads in flight.
  template <int N> INLINE void apply(const Vec<Data, N>& raw, int column, float (&values)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) values[i] = raw[i];
    if (col_scale) {
      const auto scales = load<N>(col_scale + column);
      UNROLL for (int i = 0; i < N; ++i) values[i] *= row_scale * scales[i];
    }
    if (bias) {
      const auto offsets = load<N>(bias + column);
      UNROLL for (int i = 0; i < N; ++i) values[i] += offsets[i];
    }
  }
};

struct Sum { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
struct Max { template <class T> INLINE T operator()(T a, T b) const { return max(a, b); } };

// Over each aligned group of LANES lanes. Every lane gets the result.
template <int LANES = 32, class T, class Op> INLINE T warp_reduce(T value, Op op) {
  UNROLL for (int offset = LANES / 2; offset > 0; offset /= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, offset));
  return value;
}

// Over a block of THREADS threads. Every thread gets the result.
template <int THREADS_IN_BLOCK, class T, class Op> INLINE T block_reduce(T value, Op op) {
  constexpr int WARPS_IN_BLOCK = THREADS_IN_BLOCK / 32;
  __shared__ T partial[WARPS_IN_BLOCK];
  value = warp_reduce(value, op);
  if constexpr (WARPS_IN_BLOCK > 1) {
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = partial[0];
    UNROLL for (int warp = 1; warp < WARPS_IN_BLOCK; ++warp) value = op(value, partial[warp]);
  }
  return value;
}
