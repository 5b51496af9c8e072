// A warp's attention for up to 16 query rows, by mma.sync, over tiles of keys and values in shared memory.
//
// ldmatrix moves 8-bit elements in pairs, so a lane gets other columns than the instruction expects. For keys, q is
// loaded in the same order. For values, the output comes out interleaved (see for_each_pair).
#pragma once
#include "attention_softmax.cuh"
#include "kv_read.cuh"

template <int HALVES> struct WarpAttention {
  static constexpr int STEPS = HEAD_DIM / 16;

  u32 q[STEPS][4] = {};
  Sight<HALVES> sight;
  float out[HEAD_DIM / 8][4] = {};
  Softmax<HALVES> softmax;

  // Sets row lane / 4 + 8 * h.
  INLINE void set_row(int h, const COMPUTE* query, int last_key) {
    const u32* pairs = reinterpret_cast<const u32*>(query);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if constexpr (NARROW) {
        const auto both = load<2>(pairs + step * 8 + lane_id() % 4 * 2);
        q[step][h] = both.at[0], q[step][2 + h] = both.at[1];
      } else {
        q[step][h] = pairs[step * 8 + lane_id() % 4], q[step][2 + h] = pairs[step * 8 + 4 + lane_id() % 4];
      }
    }
    sight.last[h] = last_key;
  }

  template <int TILE> INLINE void attend(const u8* tile, int first_key, int window, float scale) {
    float scores[TILE / 8][4] = {};
    UNROLL for (int row = 0; row < TILE; row += 16) score<TILE>(tile, row, scores[row / 8], scores[row / 8 + 1]);
    sight.mask(scores, first_key, window);
    softmax.raise(scores, scale);
    softmax.rescale(out);
    u32 weights[TILE / 16][4];
    softmax.weigh(scores, weights, scale);
    UNROLL for (int row = 0; row < TILE; row += 16) add_values<TILE>(tile, row, weights[row / 16]);
  }

 private:
  template <int TILE> static INLINE u32 scales(const u8* tile, int side, int low_row, int high_row) {
    const float* all = reinterpret_cast<const float*>(tile + scales_offset<TILE>(side));
    return TOKEN_SCALES ? pack2<f16>(all[low_row], all[high_row]) : 0;
  }

  template <int TILE> INLINE void score(const u8* tile, int row, float (&low)[4], float (&high)[4]) const {
    const u32 keys = shared_address(tile) + rows_offset<TILE>(KEY) + row * ROW_BYTES, lane = lane_id();
    const int mine = row + lane / 4;
    const u32 low_scale = scales<TILE>(tile, KEY, mine, mine), high_scale = scales<TILE>(tile, KEY, mine + 8, mine + 8);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if constexpr (NARROW) {
        u32 k[2];
        load_matrices<false>(k, keys + Layout::offset(lane % 16, step));
        mma(low, q[step], widen<false>(k[0], low_scale), widen<true>(k[0], low_scale));
        mma(high, q[step], widen<false>(k[1], high_scale), widen<true>(k[1], high_scale));
      } else {
        u32 k[4];
        load_matrices<false>(k, keys + Layout::offset(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
        mma(low, q[step], k[0], k[1]);
        mma(high, q[step], k[2], k[3]);
      }
    }
  }

  template <int TILE> INLINE void add_values(const u8* tile, int row, const u32 (&weights)[4]) {
    const u32 values = shared_address(tile) + rows_offset<TILE>(VALUE) + row * ROW_BYTES, lane = lane_id();
    const int mine = row + lane % 4 * 2;
    const u32 low_scales = scales<TILE>(tile, VALUE, mine, mine + 1);
    const u32 high_scales = scales<TILE>(tile, VALUE, mine + 8, mine + 9);
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if constexpr (NARROW) {
        u32 v[2];
        load_matrices<true>(v, values + Layout::offset(lane % 16, step));
        // Two columns of two tokens arrive by token, and are needed by column.
        const u32 low = __byte_perm(v[0], 0, 0x3120), high = __byte_perm(v[1], 0, 0x3120);
        mma(out[2 * step], weights, widen<false>(low, low_scales), widen<false>(high, high_scales));
        mma(out[2 * step + 1], weights, widen<true>(low, low_scales), widen<true>(high, high_scales));
      } else {
        u32 v[4];
        load_matrices<true>(v, values + Layout::offset(lane % 16, 2 * step + lane / 16));
        mma(out[2 * step], weights, v[0], v[1]);
        mma(out[2 * step + 1], weights, v[2], v[3]);
      }
    }
  }
};
