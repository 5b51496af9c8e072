// The work items that attention_plan.cu hands to the attention kernels. Each item is run once for each KV head.
//
// A long item is cut along its keys into pieces. Each piece leaves a partial result in scratch memory, and the piece
// that ends last merges them, so no second launch is needed.
#pragma once
#include "common.cuh"

constexpr int NO_WINDOW = 1 << 30;

struct Cut {
  short piece, pieces;
  int slot;  // the first piece's place in scratch memory; the others follow it
};

struct alignas(16) DecodeItem {
  int token;
  int table;   // where the sequence's blocks start in the block table
  int length;  // 0 marks an unused item
  int shared;  // the keys that the prefill kernel covers for the decode's group
  Cut cut;
};

// A tile of query rows. Row r of a chunk, or of a group of decodes, is head r % GROUP of its token r / GROUP.
struct alignas(16) PrefillItem {
  int token;  // the first of the chunk or group
  int first_row, rows;
  int position;  // of `token`. A group is placed just past its shared keys, and so sees them all.
  int table;
  int length;  // 0 marks an unused item
  Cut cut;

  INLINE bool is_group() const { return position == length; }
  // Rows past the tile's end repeat its last one.
  INLINE u32 row(int index) const { return first_row + min(index, rows - 1); }
  INLINE int last_key(int index) const { return min(position + int(row(index) / (HEADS / KV_HEADS)), length - 1); }
};

static_assert(sizeof(DecodeItem) == 32 && sizeof(PrefillItem) == 32, "ITEM_BYTES in ops/cuda/attention.py");

struct KeyRange {
  int first, tiles;
};

// A piece's share of the keys [begin, end), in tiles of TILE. The plan knows no windows, so under one there may be
// more pieces than tiles. The spare ones get no tiles and leave the count.
template <int TILE> INLINE KeyRange share_of_keys(int begin, int end, Cut& cut) {
  const u32 tiles = u32(end - begin + TILE - 1) / TILE;
  if (cut.pieces == 1) return {begin, int(tiles)};
  const u32 pieces = min(u32(cut.pieces), tiles);
  cut.pieces = pieces;
  if (cut.piece >= pieces) return {begin, 0};
  const int first = tiles * cut.piece / pieces, last = tiles * (cut.piece + 1) / pieces;
  return {begin + first * TILE, last - first};
}

// One thread calls this after a barrier with those that stored the piece's result. The counter wraps to zero, ready
// for the next layer.
INLINE bool arrives_last(u32* arrivals, int pieces) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(arrivals), "r"(pieces - 1)
               : "memory");
  return before == pieces - 1;
}

// Reads past L1, which may not know what another block of this launch stored.
template <class T> INLINE T load_fresh(const T* from) {
  static_assert(sizeof(T) == 16);
  T value;
  u32* words = reinterpret_cast<u32*>(&value);
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from)
               : "memory");
  return value;
}
