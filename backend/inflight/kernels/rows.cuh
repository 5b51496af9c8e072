// What kernels that hold a stretch of one token's row in registers share.
// Macros: DTYPE (the model's type), IN (the input's), QUANTIZE, WIDTH, THREADS, VEC elements an access, PIECES a thread.
#pragma once
#include "common.cuh"

using T = DTYPE;
#if QUANTIZE
using Out = e4m3;
#else
using Out = T;
#endif

using Values = float[PIECES][VEC];

// Calls work(piece, column) for this thread's pieces. blockIdx.y picks the stretch.
template <class Work> INLINE void each_piece(Work work) {
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    const int column = ((blockIdx.y * PIECES + piece) * THREADS + threadIdx.x) * VEC;
    if (WIDTH % (PIECES * THREADS * VEC) == 0 || column < WIDTH) work(piece, column);
  }
}

// For data that is read once: it stays out of L1, which then keeps the scales that every row needs.
template <class E> INLINE Vec<E, VEC> load_once(const E* from) {
  if constexpr (sizeof(E) * VEC == 16) {
    Vec<E, VEC> value;
    u32* words = reinterpret_cast<u32*>(&value);
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from));
    return value;
  } else {
    return load<VEC>(from);
  }
}

// Quantizing needs the whole row in one block.
INLINE void store_row(Values& values, Out* out, float* out_scales) {
  if constexpr (QUANTIZE) {
    float largest = 0.0f;
    each_piece([&](int piece, int) {
      UNROLL for (int i = 0; i < VEC; ++i) largest = fmaxf(largest, fabsf(values[piece][i]));
    });
    const float scale = fmaxf(block_reduce<THREADS>(largest, Max{}) / FP8_MAX, MIN_SCALE);
    if (threadIdx.x == 0) out_scales[blockIdx.x] = scale;
    const float inverse = 1.0f / scale;
    each_piece([&](int piece, int) {
      UNROLL for (int i = 0; i < VEC; ++i) values[piece][i] *= inverse;
    });
  }
  each_piece([&](int piece, int column) { store(out + i64(blockIdx.x) * WIDTH + column, values[piece]); });
}
