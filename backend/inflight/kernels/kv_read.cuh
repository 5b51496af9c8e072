// Brings keys and values from the cache to the tensor cores. Macro: SOFTWARE_FP8, for cards before sm_89.
#pragma once
#include "kv_cache.cuh"
#include "mma.cuh"

// A warp starts to copy TOKENS rows. Those from `valid` on become zeros: unwritten slots may hold NaN, which a
// probability of zero would not hide.
template <int TOKENS, bool ONCE = false> INLINE void copy_rows(u32 to, const u8* from, int valid) {
  constexpr int BYTES = TOKENS * ROW_BYTES;
  const u32 mine = lane_id() * 16;
  if (BYTES < 512 && mine >= BYTES) return;
  to += mine, from += mine;
  UNROLL for (int at = 0; at < BYTES; at += 512)
    if (at + 512 <= BYTES || at + mine < BYTES)
      copy_async<ONCE>(to + at, from + at, Layout::row_at(at + mine) < valid ? 16 : 0);
}

// A warp starts to copy one side of 16 tokens, from row `row` of a head's block to row `tile_row` of a tile.
template <int TILE_TOKENS, bool ONCE = false>
INLINE void copy_side(u32 tile, int tile_row, const u8* head, int row, int side, int valid) {
  copy_rows<16, ONCE>(tile + rows_offset<TILE_TOKENS>(side) + tile_row * ROW_BYTES,
                      head + rows_offset(side) + row * ROW_BYTES, valid);
  if (const int first = lane_id() * 4; TOKEN_SCALES && first < 16)
    copy_async<ONCE>(tile + scales_offset<TILE_TOKENS>(side) + (tile_row + first) * 4,
                     head + scales_offset(side) + (row + first) * 4, min(max(valid - first, 0), 4) * 4);
}

INLINE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// The low or the high two of four 8-bit elements, as f16. INT8 elements are multiplied by the two f16 `scales`.
template <bool HIGH> INLINE u32 widen(u32 bytes, u32 scales) {
  u32 pair;
  if constexpr (TOKEN_SCALES) {
    // 0x6400 | n is 1024 + n, and the flipped sign bit adds 128.
    pair = __byte_perm(bytes ^ 0x80808080, 0x64, HIGH ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
    return multiply_halves(pair, scales);
  } else if constexpr (SOFTWARE_FP8) {
    // Moved into place, the bits stand for the value / 256, subnormals too.
    pair = __byte_perm(bytes, 0, HIGH ? 0x3424 : 0x1404);
    return multiply_halves(pair & 0x80008000 | (pair & 0x7f007f00) >> 1, 0x5c005c00);
  } else {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[HIGH]));
    return pair;
  }
}
