// Scales, norms and turns q and k, and stores k and v in the cache.
// Macros: DATA, MODEL, ROTARY_DIM, SCALED, BIASED, NORMED, THREADS, HEADS_PER_TEAM, and those of kv_cache.cuh.
#include "kv_cache.cuh"

// A team of LANES lanes takes a few heads of one token, eight elements of each to a lane.
constexpr int LANES = HEAD_DIM > 128 ? 32 : HEAD_DIM > 64 ? 16 : HEAD_DIM > 32 ? 8 : HEAD_DIM > 16 ? 4 : 2;
constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr int TEAMS = ceil_div(ALL_HEADS, HEADS_PER_TEAM);
constexpr int HALF_TURN = ROTARY_DIM / 2;

// RoPE for a lane's eight elements: x * cosine + partner * sine, where the first half's sines are negated.
struct Rotation {
  float cosine[8], sine[8];
  int column;

  INLINE Rotation(const float* angles, int column) : column(column) {
    if constexpr (HALF_TURN % 8 == 0) {
      const int first = column % HALF_TURN;
      const auto cosines = load<8>(angles + first), sines = load<8>(angles + HALF_TURN + first);
      UNROLL for (int i = 0; i < 8; ++i) cosine[i] = cosines[i], sine[i] = column < HALF_TURN ? -sines[i] : sines[i];
    } else {
      UNROLL for (int i = 0; i < 8; ++i) {
        const float* angle = angles + (column + i) % HALF_TURN;
        cosine[i] = angle[0], sine[i] = column + i < HALF_TURN ? -angle[HALF_TURN] : angle[HALF_TURN];
      }
    }
  }

  INLINE void apply(float (&x)[8], bool wanted) const {
    float partner[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      const bool first_half = column + i < HALF_TURN;
      const int lane = (column + i + (first_half ? HALF_TURN : -HALF_TURN)) / 8;
      const int ahead = (i + HALF_TURN) % 8, behind = (i - HALF_TURN) & 7;
      partner[i] = __shfl_sync(ALL_LANES, x[ahead], lane, LANES);
      if (ahead != behind) {
        const float other = __shfl_sync(ALL_LANES, x[behind], lane, LANES);
        if (!first_half) partner[i] = other;
      }
    }
    UNROLL for (int i = 0; i < 8; ++i)
      if (wanted && (ROTARY_DIM == HEAD_DIM || column + i < ROTARY_DIM)) x[i] = x[i] * cosine[i] + partner[i] * sine[i];
  }
};

// A null weight leaves x as it is. Every lane of the warp must call this; `owner` is false for lanes past the head.
INLINE void normalize(float (&x)[8], const MODEL* weight, float eps, int column, bool owner) {
  float squares = 0.0f;
  UNROLL for (int i = 0; i < 8; ++i) squares += x[i] * x[i];
  const float factor = rsqrtf(warp_reduce<LANES>(owner ? squares : 0.0f, Sum()) / HEAD_DIM + eps);
  if (weight) {
    const auto weights = load<8>(weight + column);
    UNROLL for (int i = 0; i < 8; ++i) x[i] *= factor * weights[i];
  }
}

INLINE float int8_step(const float (&x)[8]) {
  float largest = 0.0f;
  UNROLL for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(x[i]));
  return fmaxf(warp_reduce<LANES>(largest, Max()) / 127.0f, MIN_SCALE);
}

INLINE void store_row(u8* head, int side, int row, int column, const float (&x)[8], float factor) {
  constexpr int RUN = sizeof(STORED) == 4 ? 4 : 8;  // no run may cross a chunk
  UNROLL for (int first = 0; first < 8; first += RUN) {
    float run[RUN];
    UNROLL for (int i = 0; i < RUN; ++i) run[i] = NARROW ? x[first + i] * factor : x[first + i];
    store(reinterpret_cast<STORED*>(head + element_offset(side, row, column + first)), run);
  }
}

// `q` has the strides of `qkv`, and may be the same memory.
extern "C" __global__ void __launch_bounds__(THREADS)
kv_write(const DATA* qkv, const float* row_scales, const float* col_scale, const MODEL* bias, COMPUTE* q, int stride,
         int tokens, const int* positions, const int* slots, u8* cache, const float* rope, const MODEL* q_weight,
         const MODEL* k_weight, float q_eps, float k_eps, float k_factor, float v_factor) {
  take_turn();
  // Spare lanes repeat their neighbours' work and store nothing, which keeps warps whole for the shuffles.
  const u32 team = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const int token = min(team / TEAMS, tokens - 1), first_head = team % TEAMS * HEADS_PER_TEAM;
  const bool owner = threadIdx.x % LANES * 8 < HEAD_DIM && team / TEAMS < tokens;
  const int column = min(threadIdx.x % LANES * 8, HEAD_DIM - 8);

  // With no test for null pointers in the way, all loads start together.
  if constexpr (SCALED) __builtin_assume(col_scale != nullptr);
  if constexpr (BIASED) __builtin_assume(bias != nullptr);
  const int position = positions[token], slot = slots[token];
  const Scaled<DATA, MODEL> source(qkv, row_scales, SCALED ? col_scale : nullptr, BIASED ? bias : nullptr,
                                   token, stride);
  float x[HEADS_PER_TEAM][8];
  UNROLL for (int i = 0; i < HEADS_PER_TEAM; ++i) {
    const int at = min(first_head + i, ALL_HEADS - 1) * HEAD_DIM + column;
    source.apply(load<8>(source.row + at), at, x[i]);
  }
#if ROTARY_DIM
  const Rotation rotation(rope + i64(position) * ROTARY_DIM, column);
#endif

  UNROLL for (int i = 0; i < HEADS_PER_TEAM; ++i) {
    const int head = first_head + i;
    const bool is_q = head < HEADS, is_v = head >= HEADS + KV_HEADS;
    if constexpr (NORMED)
      normalize(x[i], is_q ? q_weight : is_v ? nullptr : k_weight, is_q ? q_eps : k_eps, column, owner);
#if ROTARY_DIM
    rotation.apply(x[i], !is_v);
#endif
    const float step = TOKEN_SCALES ? int8_step(x[i]) : 1.0f;
    if (!owner || head >= ALL_HEADS || slot < 0) continue;
    if (is_q) {
      store(q + i64(token) * stride + head * HEAD_DIM + column, x[i]);
    } else {
      const int side = is_v ? VALUE : KEY, row = u32(slot) % BLOCK_SIZE;
      u8* to = cache + head_offset(u32(slot) / BLOCK_SIZE, head - HEADS - side * KV_HEADS);
      store_row(to, side, row, column, x[i], TOKEN_SCALES ? 1.0f / step : is_v ? v_factor : k_factor);
      if (TOKEN_SCALES && column == 0) reinterpret_cast<float*>(to + scales_offset(side))[row] = step;
    }
  }
}
