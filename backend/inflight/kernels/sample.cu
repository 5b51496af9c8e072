// Greedy, temperature, top-k and top-p sampling without a sort. One block a row of logits of type DTYPE.
// All sums that choose a cut-off are integers, so the same logits and seed always give the same token.
#include "common.cuh"

using T = DTYPE;

constexpr int THREADS = 1024, VEC = 16 / sizeof(T);
constexpr int BINS = 2 * THREADS, BIN_BITS = 11;
constexpr u32 LAST_RANK = BINS * BINS - 1;
// The noise spans less than this, so a token this many temperatures below the best is never drawn.
constexpr float REACH = 32.0f;
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;

// DrawField in ops/types.py.
struct Draw { int row, position; float temperature; int top_k; float top_p; u32 seed_low, seed_high; };

struct Logits {
  const T* row;
  int size;

  // Calls work(token, logit) for this thread's tokens, in rising order.
  template <class Work> INLINE void each(Work work) const {
    constexpr int AHEAD = 4, STRIDE = THREADS * VEC;
    const int whole = size - size % VEC;
    for (int first = threadIdx.x * VEC; first < whole; first += AHEAD * STRIDE) {
      Vec<T, VEC> loaded[AHEAD];
      UNROLL for (int n = 0; n < AHEAD; ++n)
        if (first + n * STRIDE < whole) loaded[n] = load<VEC>(row + first + n * STRIDE);
      UNROLL for (int n = 0; n < AHEAD; ++n)
        if (first + n * STRIDE < whole)
          UNROLL for (int i = 0; i < VEC; ++i) work(first + n * STRIDE + i, loaded[n][i]);
    }
    if (whole + threadIdx.x < size) work(whole + threadIdx.x, to_float(row[whole + threadIdx.x]));
  }
};

// The highest score, and among equals the lowest token.
struct Best {
  float score = -INF;
  int token = 0;

  INLINE void offer(int candidate, float its_score) {
    if (its_score > score) score = its_score, token = candidate;
  }
  INLINE Best of_block() const {
    const float highest = block_reduce<THREADS>(score, Max{});
    return {highest, -block_reduce<THREADS>(score == highest ? -token : -0x7fffffff, Max{})};
  }
};

// Places a logit on a scale from 0 (the best) to LAST_RANK. Logits beyond `span` get a rank past that.
struct Ranking {
  float best, span, ranks_per_logit;

  INLINE u32 operator()(float logit) const {
    const float gap = best - logit;
    return gap <= span ? min(u32(gap * ranks_per_logit), LAST_RANK) : LAST_RANK + 1;
  }
};

// The lowest rank at which the weights of ranks up to `limit` add up to target_of(their total).
// Two histograms find it: one over a rank's high bits, then one over the low bits within the bin that was hit.
template <class WeightOf, class TargetOf>
INLINE u32 cut_off(const Logits& logits, const Ranking& rank_of, u32 limit, WeightOf weight_of, TargetOf target_of) {
  __shared__ u32 bins[BINS], warp_sums[THREADS / 32], found_bin, found_before;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, mine = 2 * threadIdx.x;
  u32 prefix = 0, target = 0;
  for (int shift = BIN_BITS; shift >= 0; shift -= BIN_BITS) {
    bins[mine] = bins[mine + 1] = 0;
    __syncthreads();
    logits.each([&](int, float logit) {
      const u32 rank = rank_of(logit);
      if (rank <= limit && rank >> (shift + BIN_BITS) == prefix) atomicAdd(&bins[(rank >> shift) % BINS], weight_of(logit));
    });
    __syncthreads();

    const u32 first = bins[mine], both = first + bins[mine + 1];
    u32 through = both;
    UNROLL for (int offset = 1; offset < 32; offset *= 2) {
      const u32 lower = __shfl_up_sync(ALL_LANES, through, offset);
      if (lane >= offset) through += lower;
    }
    if (lane == 31) warp_sums[warp] = through;
    __syncthreads();
    through += __reduce_add_sync(ALL_LANES, lane < warp ? warp_sums[lane] : 0);
    if (shift) {
      const u32 total = __reduce_add_sync(ALL_LANES, warp_sums[lane]);
      target = max(1u, min(target_of(total), total));
    }
    const u32 before = through - both;
    if (before < target && target <= through) {
      const bool second = before + first < target;
      found_bin = mine + second;
      found_before = before + (second ? first : 0);
    }
    __syncthreads();
    prefix = prefix << BIN_BITS | found_bin;
    target -= found_before;
  }
  return prefix;
}

INLINE u64 mix(u64 z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

// The same function as gumbel_noise in ops/reference/sampling.py.
INLINE float gumbel_noise(u64 stream, int token) {
  const float uniform = (float(u32(mix(stream + token * GOLDEN) >> 32)) + 0.5f) * 0x1p-32f;
  return -__logf(-log1pf(-fminf(uniform, 1.0f - 0x1p-24f)));
}

INLINE int draw_token(const Logits& logits, float best, const Draw& draw) {
  const float sharpness = 1.0f / draw.temperature;
  const bool by_count = draw.top_k > 0 && draw.top_k < logits.size, by_mass = draw.top_p < 1.0f;
  const auto odds = [&](float logit) { return fast_exp2((logit - best) * sharpness * LOG2E); };
  Ranking rank_of{best, REACH * draw.temperature, 0.0f};
  u32 limit = LAST_RANK;

  if (by_count || by_mass) {
    float widest = 0.0f, mass = 0.0f;
    logits.each([&](int, float logit) {
      if (best - logit <= rank_of.span) widest = fmaxf(widest, best - logit);
      mass += odds(logit);
    });
    rank_of.span = block_reduce<THREADS>(widest, Max{});
    rank_of.ranks_per_logit = LAST_RANK / fmaxf(rank_of.span, 1e-30f);
    const float units = 0x1p31f / block_reduce<THREADS>(mass, Sum{});
    if (by_count) limit = cut_off(logits, rank_of, limit, [](float) { return 1u; }, [&](u32) { return u32(draw.top_k); });
    if (by_mass)
      limit = cut_off(logits, rank_of, limit, [&](float logit) { return __float2uint_rn(odds(logit) * units); },
                      [&](u32 total) { return __double2uint_ru(double(total) * draw.top_p); });
  }

  const u64 stream = mix(mix(u64(draw.seed_high) << 32 | draw.seed_low) + draw.position * GOLDEN);
  Best drawn;
  logits.each([&](int token, float logit) {
    if (rank_of(logit) <= limit) drawn.offer(token, (logit - best) * sharpness + gumbel_noise(stream, token));
  });
  return drawn.of_block().token;
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample(const T* all_logits, int stride, int vocab_size, const Draw* draws, int* last, int* tokens) {
  const Logits logits{all_logits + i64(blockIdx.x) * stride, vocab_size};
  const Draw draw = draws[blockIdx.x];
  Best best;
  logits.each([&](int token, float logit) { best.offer(token, logit == logit ? logit : INF); });
  best = best.of_block();

  int token = best.token;
  if (fabsf(best.score) == INF) token = -1;
  else if (draw.temperature > 0.0f) token = draw_token(logits, best.score, draw);
  if (threadIdx.x == 0) {
    tokens[blockIdx.x] = token;
    last[draw.row] = max(token, 0);
  }
}
