// Barriers, bulk copies and warpgroup products of sm_90a.
#pragma once
#include "mma.cuh"

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  INLINE void arrive_as_warp() {
    if (lane_id() == 0) arrive();
  }
  // Holds the phase open until this thread's copy_async calls have landed.
  INLINE void include_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Starts a bulk copy, and holds the phase open until it has landed.
  INLINE void include_bulk_copy(u32 to, const void* from, int bytes) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        ::"r"(shared_address(this)), "r"(to), "l"(from), "r"(bytes)
        : "memory");
  }
  // Waits for the end of a phase. Phases count from 0, and phase -1 has already ended.
  INLINE void wait(u32 phase) {
    asm volatile(
        "{\n.reg .pred ended;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n}" ::"r"(shared_address(this)),
        "r"(phase % 2)
        : "memory");
  }
};

// Guards N buffers that are filled and read in turn. Uses are numbered from 0, and use n takes buffer n % N.
template <int N> struct Ring {
  Barrier filled[N], freed[N];

  INLINE void init(int writers, int readers) {
    UNROLL for (int i = 0; i < N; ++i) filled[i].init(writers), freed[i].init(readers);
  }
  // Waits until the buffer is free, and returns the barrier on which its writers arrive.
  INLINE Barrier& claim(u32 use) {
    freed[use % N].wait(use / N - 1);
    return filled[use % N];
  }
  INLINE void await(u32 use) { filled[use % N].wait(use / N); }
  INLINE void release(u32 use) { freed[use % N].arrive_as_warp(); }
};

// Orders ordinary accesses to shared memory with those of wgmma and bulk copies.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int THREADS> INLINE void sync_named(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}
template <int THREADS> INLINE void arrive_named(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

template <int REGISTERS> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Describes a matrix in the 128-byte swizzle, whose panels of eight rows follow each other.
template <int ROW_BYTES> struct Operand {
  u32 low;

  INLINE explicit Operand(const void* matrix) : low((shared_address(matrix) & 0x3ffff) / 16 | 1024 / 16 << 16) {}
  INLINE u64 at(int bytes) const { return u64(1u << 30 | 8 * ROW_BYTES / 16) << 32 | (low + bytes / 16); }
  // Step `step` of a product that sums over 16 columns, or over 16 rows, at a time.
  INLINE u64 columns(int step) const { return at(step / 4 * 1024 + step % 4 * 32); }
  INLINE u64 rows(int step) const { return at(step * 16 * ROW_BYTES); }
};

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across this point. It cannot see wgmma still using them.
template <class T, int N> INLINE void pin(T (&x)[N][4]) {
  UNROLL for (int j = 0; j < N; ++j)
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (same<T, float>) asm volatile("" : "+f"(x[j][i])::"memory");
      else asm volatile("" : "+r"(x[j][i])::"memory");
    }
}

#define EACH_4(m, j) m(c[j][0]), m(c[j][1]), m(c[j][2]), m(c[j][3])
#define EACH_16(m, j) EACH_4(m, j), EACH_4(m, j + 1), EACH_4(m, j + 2), EACH_4(m, j + 3)
#define EACH_32(m) EACH_16(m, 0), EACH_16(m, 4)
#define EACH_64(m) EACH_32(m), EACH_16(m, 8), EACH_16(m, 12)
#define FIRST_32                                                         \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64                                                                                \
  FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
           "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" OPERAND_TYPES

// c[64 x 128] = a[64 x 16] b[128 x 16]^T, added to c if ADD
template <bool ADD> INLINE void product_with_transpose(float (&c)[16][4], u64 a, u64 b) {
  if constexpr (ADD)
    asm volatile(WGMMA(128) " {" FIRST_64 "}, %64, %65, 1, 1, 1, 0, 0;" : EACH_64("+f") : "l"(a), "l"(b));
  else
    asm volatile(WGMMA(128) " {" FIRST_64 "}, %64, %65, 0, 1, 1, 0, 0;" : EACH_64("=f") : "l"(a), "l"(b));
}

// c[64 x 8 N] += a[64 x 16] b[16 x 8 N]
template <int N> INLINE void add_product(float (&c)[N][4], const u32 (&a)[4], u64 b) {
  static_assert(N == 8 || N == 16);
  if constexpr (N == 16)
    asm volatile(WGMMA(128) " {" FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : EACH_64("+f")
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  else
    asm volatile(WGMMA(64) " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : EACH_32("+f")
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
