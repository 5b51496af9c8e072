// Asynchronous copies and tensor-core instructions of sm_80 and later. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "common.cuh"

#define QUOTE_TOKEN(x) #x
#define QUOTE(x) QUOTE_TOKEN(x)
// The operand types of a product. PTX and common.cuh use the same names.
#define OPERAND_TYPES "." QUOTE(COMPUTE) "." QUOTE(COMPUTE)

INLINE u32 lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that all lanes agree, so what follows from this can use uniform registers.
INLINE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Hides from ptxas that all lanes hold the same value.
INLINE u32 per_lane(u32 value) { return __shfl_sync(ALL_LANES, value ^ lane_id(), lane_id() ^ 1) ^ lane_id() ^ 1; }

// Copies `bytes` of 16, and fills the rest with zeros. Data that is read ONCE is the first to leave L2. The base of
// `to` must then come from per_lane: ptxas 13.0 emits an illegal instruction if it keeps that in a uniform register.
template <bool ONCE = false> INLINE void copy_async(u32 to, const void* from, int bytes = 16) {
  if constexpr (ONCE) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                 ::"r"(to), "l"(from), "r"(bytes), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  }
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// N 8x8 matrices of 16-bit elements. Lane 8 * i + r gives the address of row r of matrix i.
template <bool TRANSPOSE, int N> INLINE void load_matrices(u32 (&m)[N], u32 row) {
#define LOAD_MATRICES(shape, operands, ...) \
  asm volatile("ldmatrix.sync.aligned.m8n8" shape ".shared.b16 " operands : __VA_ARGS__ : "r"(row) : "memory")
  if constexpr (N == 2 && TRANSPOSE) LOAD_MATRICES(".x2.trans", "{%0, %1}, [%2];", "=r"(m[0]), "=r"(m[1]));
  else if constexpr (N == 2) LOAD_MATRICES(".x2", "{%0, %1}, [%2];", "=r"(m[0]), "=r"(m[1]));
  else if constexpr (TRANSPOSE)
    LOAD_MATRICES(".x4.trans", "{%0, %1, %2, %3}, [%4];", "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]));
  else LOAD_MATRICES(".x4", "{%0, %1, %2, %3}, [%4];", "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]));
#undef LOAD_MATRICES
}

// c[16 x 8] += a[16 x 16] b[16 x 8]
INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32" OPERAND_TYPES ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}
