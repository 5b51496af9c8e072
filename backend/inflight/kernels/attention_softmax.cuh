// Masks and the running softmax, in base 2, on tensor-core accumulators.
//
// mma.sync and wgmma agree on the layout: a warp holds 16 rows, and x[j][2 * h + i] of a lane is row lane / 4 + 8 * h,
// column 8 * j + 2 * (lane % 4) + i. With HALVES = 1 only the first eight rows are worked on.
#pragma once
#include "mma.cuh"

// Finite, so that a row that has seen no key yet gives zeros and not NaN.
constexpr float LOWEST_SCORE = -1e30f;

// Weights are exp2(score - top), and `sum` is their total.
struct Weights {
  float top = LOWEST_SCORE, sum = 0.0f;

  struct Factors {
    float mine, other;
  };

  // Takes in the weights of other keys. The factors bring both weighted sums of values to the new top.
  INLINE Factors absorb(float other_top, float other_sum) {
    const float highest = fmaxf(top, other_top);
    const Factors factors{fast_exp2(top - highest), fast_exp2(other_top - highest)};
    top = highest, sum = sum * factors.mine + other_sum * factors.other;
    return factors;
  }
  INLINE float inverse() const { return sum == 0.0f ? 0.0f : __fdividef(1.0f, sum); }
  // The top at which the sum would be 1.
  INLINE float log_sum() const { return top + __log2f(sum); }
};

// Which keys a lane's rows see.
template <int HALVES> struct Sight {
  int last[HALVES];

  // Hides the keys after each row's last, and those before its window. The tile starts at key `first`.
  // Returns false if the warp's rows see all of it.
  template <int N> INLINE bool mask(float (&scores)[N][4], int first, int window) const {
    const bool too_new = last[0] < first + N * 8 - 1, too_old = last[HALVES - 1] - window >= first;
    if (__builtin_expect(!__any_sync(ALL_LANES, too_new | too_old), true)) return false;
    const int mine = first + lane_id() % 4 * 2;
    UNROLL for (int j = 0; j < N; ++j)
      UNROLL for (int i = 0; i < 2 * HALVES; ++i)
        if (j * 8 + i % 2 > last[i / 2] - mine) scores[j][i] = -INF;
    if (__builtin_expect(!__any_sync(ALL_LANES, too_old), true)) return true;
    UNROLL for (int j = 0; j < N; ++j)
      UNROLL for (int i = 0; i < 2 * HALVES; ++i)
        if (j * 8 + i % 2 <= last[i / 2] - window - mine) scores[j][i] = -INF;
    return true;
  }
};

// For each tile: `raise` the top, `rescale` the output so far, and `weigh`.
template <int HALVES> struct Softmax {
  // The top moves only when a score passes it by this much, so that most tiles leave the output unscaled.
  static constexpr float HEADROOM = 6.0f;
  static constexpr float LARGEST_SUM = 16384.0f;

  Weights rows[HALVES];  // each lane sums its own columns, until `gather`
  float factor[HALVES];

  template <int N> INLINE void raise(const float (&scores)[N][4], float scale) {
    UNROLL for (int h = 0; h < HALVES; ++h) {
      float even = scores[0][2 * h], odd = scores[0][2 * h + 1];
      UNROLL for (int j = 1; j < N; ++j) even = fmaxf(even, scores[j][2 * h]), odd = fmaxf(odd, scores[j][2 * h + 1]);
      const float highest = warp_reduce<4>(fmaxf(even, odd), Max()) * scale;
      const float top = highest > rows[h].top + HEADROOM ? highest : rows[h].top;
      factor[h] = fast_exp2(rows[h].top - top);
      rows[h] = {top, rows[h].sum * factor[h]};
    }
  }

  // Turns scores into weights, as left operands of 16 keys each. Unless the top was `raised` for this tile, they may
  // come out too large for f16. Then the result is false and nothing was added to the sums.
  template <int N>
  INLINE bool weigh(const float (&scores)[N][4], u32 (&operands)[N / 2][4], float scale, bool raised = true) {
    float sums[HALVES];
    UNROLL for (int j = 0; j < N; ++j)
      UNROLL for (int h = 0; h < 2; ++h) {
        u32& pair = operands[j / 2][j % 2 * 2 + h] = 0;
        if (h >= HALVES) continue;
        const float low = fast_exp2(scores[j][2 * h] * scale - rows[h].top);
        const float high = fast_exp2(scores[j][2 * h + 1] * scale - rows[h].top);
        sums[h] = j ? sums[h] + low + high : low + high;
        pair = pack2<COMPUTE>(low, high);
      }
    if (!raised && __any_sync(ALL_LANES, fmaxf(sums[0], sums[HALVES - 1]) > LARGEST_SUM)) return false;
    UNROLL for (int h = 0; h < HALVES; ++h) rows[h].sum += sums[h];
    return true;
  }

  template <int N> INLINE void rescale(float (&out)[N][4]) const {
    if (__builtin_expect(!__any_sync(ALL_LANES, factor[0] != 1.0f || factor[HALVES - 1] != 1.0f), true)) return;
    UNROLL for (int j = 0; j < N; ++j)
      UNROLL for (int i = 0; i < 2 * HALVES; ++i) out[j][i] *= factor[i / 2];
  }

  INLINE void gather() {
    UNROLL for (int h = 0; h < HALVES; ++h) rows[h].sum = warp_reduce<4>(rows[h].sum, Sum());
  }
};

template <int N> INLINE void clear(float (&x)[N][4]) {
  UNROLL for (int j = 0; j < N; ++j)
    UNROLL for (int i = 0; i < 4; ++i) x[j][i] = 0.0f;
}

// Calls visit(column, first, second) for a lane's pairs of neighbouring columns in half `h`. In an INTERLEAVED
// output, accumulators 2 * j and 2 * j + 1 hold the even and the odd ones of 16 columns.
template <bool INTERLEAVED, int N, class Visit>
INLINE void for_each_pair(const float (&out)[N][4], int h, Visit visit) {
  UNROLL for (int j = 0; j < N; ++j) {
    if constexpr (INTERLEAVED)
      visit(j / 2 * 16 + j % 2 * 2 + lane_id() % 4 * 4, out[j & ~1][2 * h + j % 2], out[j | 1][2 * h + j % 2]);
    else visit(j * 8 + lane_id() % 4 * 2, out[j][2 * h], out[j][2 * h + 1]);
  }
}
