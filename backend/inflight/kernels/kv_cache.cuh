// The layout of the KV cache. Macros: HEADS, KV_HEADS, HEAD_DIM, STORED (the cache's type), COMPUTE (q's type).
//
// A block holds, for each KV head: its keys, its values and, in INT8, a float scale for each key and each value.
// Keys and values lie as tensor cores want them in shared memory, so a plain copy brings them there.
#pragma once
#include "common.cuh"

constexpr int BLOCK_SIZE = 32;
constexpr int GROUP = HEADS / KV_HEADS;
constexpr bool NARROW = sizeof(STORED) == 1;
constexpr bool TOKEN_SCALES = same<STORED, i8>;

// A row is a token's 16-byte chunks. Eight rows are stored together, in panels up to 128 bytes wide. Within a panel
// each row has its chunks in another order, so that one chunk of eight rows touches every bank once. At full width
// this is wgmma's 128-byte swizzle.
template <int BYTES, int WIDEST = 8> struct Swizzled {
  static constexpr int ROW_BYTES = BYTES;
  static constexpr int CHUNKS = BYTES / 16;
  // In chunks: the largest power of two, up to WIDEST, that divides the row.
  static constexpr int PANEL = (CHUNKS | WIDEST) & -(CHUNKS | WIDEST);

  static INLINE u32 offset(u32 row, u32 chunk) {
    return row / 8 * 8 * BYTES + chunk / PANEL * PANEL * 128 + row % 8 * PANEL * 16 +
           (chunk % PANEL ^ row % 8 * PANEL / 8) * 16;
  }
  static INLINE int row_at(u32 offset) { return offset / (8 * BYTES) * 8 + offset / (PANEL * 16) % 8; }
};

// A panel of 8-bit elements widens to one of 16-bit elements.
using Layout = Swizzled<HEAD_DIM * sizeof(STORED), NARROW ? 4 : 8>;
constexpr int ROW_BYTES = Layout::ROW_BYTES;
constexpr int TOKEN_BYTES = 2 * (ROW_BYTES + (TOKEN_SCALES ? 4 : 0));

enum Side { KEY, VALUE };

// Where things lie in one head's part of a block, or in a tile of TOKENS tokens in shared memory.
template <int TOKENS = BLOCK_SIZE> constexpr int rows_offset(int side) { return side * TOKENS * ROW_BYTES; }
template <int TOKENS = BLOCK_SIZE> constexpr int scales_offset(int side) { return TOKENS * (2 * ROW_BYTES + side * 4); }

INLINE i64 head_offset(int block, int head) { return (i64(block) * KV_HEADS + head) * (BLOCK_SIZE * TOKEN_BYTES); }

INLINE u32 element_offset(int side, u32 row, u32 column) {
  const u32 byte = column * sizeof(STORED);
  return rows_offset(side) + Layout::offset(row, byte / 16) + byte % 16;
}

INLINE float token_scale(const u8* head, int side, int row) {
  return TOKEN_SCALES ? reinterpret_cast<const float*>(head + scales_offset(side))[row] : 1.0f;
}
