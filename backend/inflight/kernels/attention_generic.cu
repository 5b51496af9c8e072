// Attention without tensor cores. A warp takes one query head of one token, and a block of keys at a time.
// It serves float32. With ADD_SINKS it instead adds the first SINKS keys to what any kernel found in the window.
// Macros: OUT, SINKS, ADD_SINKS, and those of kv_cache.cuh.
#include "attention_softmax.cuh"
#include "kv_cache.cuh"

static_assert(BLOCK_SIZE == 32, "a lane scores one key of a block");
constexpr int COLUMNS = ceil_div(HEAD_DIM, 32);

INLINE int sequence_of(int token, const int* query_starts, int sequences) {
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (query_starts[middle] <= token) low = middle;
    else high = middle;
  }
  return low;
}

// An element of q as RoPE would have made it `distance` positions earlier. Position 0's cosine is the table's amplitude.
INLINE float turned_back(const COMPUTE* q, int column, const float* rope, int half, int distance) {
  if (column >= 2 * half) return to_float(q[column]);
  const float* angle = rope + i64(distance) * 2 * half + column % half;
  const float partner = column < half ? to_float(q[column + half]) : -to_float(q[column - half]);
  return (to_float(q[column]) * angle[0] + partner * angle[half]) / rope[0];
}

extern "C" __global__ void __launch_bounds__(32)
attention_generic(const COMPUTE* q, int q_stride, const u8* cache, const int* table, OUT* out, float scale,
                  float out_factor, int window, int table_stride, const int* counts, const int* rows,
                  const int* query_starts, const int* seq_lens, float* log_sums, const float* rope, int rotary_dim) {
  const int token = blockIdx.x, head = blockIdx.y, lane = threadIdx.x, sequences = counts[0] + counts[1];
  if (sequences == 0 || token >= query_starts[sequences]) return;
  const int sequence = sequence_of(token, query_starts, sequences);
  const int length = seq_lens[sequence] - (query_starts[sequence + 1] - token) + 1, behind = max(length - window, 0);
  const int begin = ADD_SINKS ? 0 : behind, end = ADD_SINKS ? min(behind, SINKS) : length;
  if (begin == end) return;
  const int* blocks = table + i64(rows[sequence]) * table_stride;
  OUT* const result = out + (i64(token) * HEADS + head) * HEAD_DIM;

  __shared__ __align__(16) float query[HEAD_DIM];
  const COMPUTE* given = q + i64(token) * q_stride + head * HEAD_DIM;
  for (int column = lane; column < HEAD_DIM; column += 32)
    query[column] = turned_back(given, column, rope, ADD_SINKS ? rotary_dim / 2 : 0, max(behind - SINKS, 0));
  __syncwarp();

  Weights weights;
  float sums[COLUMNS] = {};
  if constexpr (ADD_SINKS) {
    weights = {log_sums[token * HEADS + head], 1.0f};
    UNROLL for (int i = 0; i < COLUMNS; ++i)
      if (i * 32 + lane < HEAD_DIM) sums[i] = to_float(result[i * 32 + lane]) / out_factor;
  }
  for (int first = begin & -BLOCK_SIZE; first < end; first += BLOCK_SIZE) {
    const u8* stored = cache + head_offset(blocks[first / BLOCK_SIZE], head / GROUP);
    const auto at = [&](int side, int row, int column) {
      return reinterpret_cast<const STORED*>(stored + element_offset(side, row, column));
    };
    float score = 0.0f;
    for (int column = 0; column < HEAD_DIM; column += 4) {
      const auto k = load<4>(at(KEY, lane, column));
      const auto mine = load<4>(query + column);
      UNROLL for (int i = 0; i < 4; ++i) score += mine[i] * k[i];
    }
    score = first + lane >= begin && first + lane < end ? score * token_scale(stored, KEY, lane) * scale : -INF;
    const float top = warp_reduce(score, Max()), weight = fast_exp2(score - top);
    const auto factors = weights.absorb(top, warp_reduce(weight, Sum()));
    UNROLL for (int i = 0; i < COLUMNS; ++i) sums[i] *= factors.mine;
    for (int row = max(begin - first, 0); row < min(end - first, BLOCK_SIZE); ++row) {
      const float share = __shfl_sync(ALL_LANES, weight, row) * factors.other * token_scale(stored, VALUE, row);
      UNROLL for (int i = 0; i < COLUMNS; ++i)
        if (i * 32 + lane < HEAD_DIM) sums[i] += share * to_float(*at(VALUE, row, i * 32 + lane));
    }
  }
  UNROLL for (int i = 0; i < COLUMNS; ++i)
    if (i * 32 + lane < HEAD_DIM) result[i * 32 + lane] = from_float<OUT>(sums[i] / weights.sum * out_factor);
  if (SINKS && !ADD_SINKS && lane == 0) log_sums[token * HEADS + head] = weights.log_sum();
}
