// Attention for sequences with one new token. A block takes one item for the query heads of one KV head.
// Its warps take turns at the tiles, each through a ring of its own, and meet only to add up their results.
// Macros: OUT, WARPS, STAGES, RESIDENT (blocks on a multiprocessor), SHARED_BYTES, and those of the headers.
#include "attention_warp.cuh"
#include "attention_work.cuh"

constexpr int THREADS = WARPS * 32;
constexpr int KEYS = 16;
constexpr int TILE_BYTES = KEYS * TOKEN_BYTES;
// A group of more than 16 query heads is shared out among several blocks.
constexpr int PARTS = ceil_div(GROUP, 16), ROWS = ceil_div(GROUP, PARTS), UNITS = KV_HEADS * PARTS;
constexpr int HALVES = ceil_div(ROWS, 8);
constexpr int QUADS = HEAD_DIM / 4;

// What a warp or a piece found for one query head: the weighted sum of values, not yet divided.
struct alignas(16) Partial {
  Vec<float, 4> quads[QUADS];
  Vec<float, 4> weights;  // top, sum
};

union WarpMemory {
  u8 ring[STAGES][TILE_BYTES];
  Partial partials[ROWS];
};
static_assert(WARPS * sizeof(WarpMemory) == SHARED_BYTES);

// Four columns of one query head, added up over partial results.
struct Total {
  Weights weights;
  float values[4] = {};

  template <class T> INLINE void add(const Vec<T, 4>& quad, float top, float sum) {
    const auto factors = weights.absorb(top, sum);
    UNROLL for (int i = 0; i < 4; ++i) values[i] = values[i] * factors.mine + quad[i] * factors.other;
  }
  INLINE void store_result(OUT* to, float factor, float* log_sum) {
    if (SINKS) *log_sum = weights.log_sum();
    factor *= weights.inverse();
    UNROLL for (int i = 0; i < 4; ++i) values[i] *= factor;
    store(to, values);
  }
  INLINE void store_partial(Partial& to, int quad) const {
    store(to.quads[quad].at, values);
    if (quad == 0) to.weights = {weights.top, weights.sum};
  }
};

INLINE void attend_range(WarpAttention<HALVES>& attention, WarpMemory& memory, const u8* cache, const int* blocks,
                         int head, KeyRange range, int length, int window, float scale) {
  const int warp = warp_id(), tiles = (range.tiles - warp + WARPS - 1) / WARPS;
  const auto first_key = [&](int tile) { return u32(range.first + (tile * WARPS + warp) * KEYS); };
  int block = 0;  // the lanes hold the blocks of 32 tiles, so that few copies wait for the table
  const auto fetch = [&](int tile, int stage) {
    if (tile < tiles) {
      if (tile % 32 == 0 && tile + lane_id() < tiles) block = blocks[first_key(tile + lane_id()) / BLOCK_SIZE];
      const u8* from = cache + head_offset(__shfl_sync(ALL_LANES, block, tile % 32), head);
      const u32 key = first_key(tile), to = per_lane(shared_address(memory.ring[stage]));
      UNROLL for (int side = KEY; side <= VALUE; ++side)
        copy_side<KEYS, true>(to, 0, from, key % BLOCK_SIZE, side, length - key);
    }
    commit_copies();
  };

  // The first rounds only fill the ring.
  _Pragma("unroll 1") for (int tile = -STAGES, stage = 0; tile < tiles; ++tile) {
    if (tile >= 0) {
      await_copies<STAGES - 1>();
      __syncwarp();
      attention.attend<KEYS>(memory.ring[stage], first_key(tile), window, scale);
      __syncwarp();
    }
    fetch(tile + STAGES, stage);
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }
}

INLINE void publish(WarpAttention<HALVES>& attention, WarpMemory& memory) {
  attention.softmax.gather();
  UNROLL for (int h = 0; h < HALVES; ++h) {
    const int row = lane_id() / 4 + 8 * h;
    if (row >= ROWS) continue;
    Partial& partial = memory.partials[row];
    for_each_pair<NARROW>(attention.out, h, [&](int column, float first, float second) {
      store(partial.quads[0].at + column, {first, second});
    });
    if (lane_id() % 4 == 0) partial.weights = {attention.softmax.rows[h].top, attention.softmax.rows[h].sum};
  }
}

// `group_out` and `group_log_sums` are the prefill kernel's results over shared keys. With SINKS there is a window, and
// so no group: both kernels then leave every token's log-sum there, for attention_generic.cu.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
attention_decode(const COMPUTE* q, int q_stride, const u8* cache, const int* table, OUT* out, float scale,
                 float out_factor, int window, const COMPUTE* group_out, float* group_log_sums,
                 const DecodeItem* items, u32* arrivals, Partial* partials) {
  extern __shared__ __align__(128) WarpMemory memory[];
  take_turn();
  DecodeItem item = items[blockIdx.x / UNITS];
  if (item.length == 0) return;
  const int shared = window == NO_WINDOW ? item.shared : 0;
  const KeyRange range = share_of_keys<KEYS>(max(shared, item.length - window) & -KEYS, item.length, item.cut);
  if (range.tiles == 0) return;
  const int unit = blockIdx.x % UNITS, head = unit / PARTS;
  const int first_head = head * GROUP + unit % PARTS * ROWS, rows = min(ROWS, GROUP - unit % PARTS * ROWS);

  WarpAttention<HALVES> attention;
  UNROLL for (int h = 0; h < HALVES; ++h) {
    const int row = min(int(lane_id() / 4 + 8 * h), rows - 1);
    attention.set_row(h, q + i64(item.token) * q_stride + (first_head + row) * HEAD_DIM, item.length - 1);
  }
  attend_range(attention, memory[warp_id()], cache, table + item.table, head, range, item.length, window, scale);
  publish(attention, memory[warp_id()]);
  __syncthreads();

  const i64 first_row = i64(item.token) * HEADS + first_head;
  const auto partial = [&](int piece, int row) {
    return partials + ((item.cut.slot + piece) * UNITS + unit) * ROWS + row;
  };
  for (u32 at = threadIdx.x; at < rows * QUADS; at += THREADS) {
    const int row = at / QUADS, quad = at % QUADS;
    Total total;
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
      const Partial& found = memory[warp].partials[row];
      total.add(found.quads[quad], found.weights[0], found.weights[1]);
    }
    if (shared && item.cut.piece == 0)
      total.add(load<4>(group_out + first_row * HEAD_DIM + at * 4), group_log_sums[first_row + row], 1.0f);
    if (item.cut.pieces == 1)
      total.store_result(out + first_row * HEAD_DIM + at * 4, out_factor, group_log_sums + first_row + row);
    else total.store_partial(*partial(item.cut.piece, row), quad);
  }
  if (item.cut.pieces == 1) return;

  __syncthreads();
  const bool last = threadIdx.x == 0 && arrives_last(arrivals + item.cut.slot * UNITS + unit, item.cut.pieces);
  if (!__syncthreads_or(last)) return;
  for (u32 at = threadIdx.x; at < rows * QUADS; at += THREADS) {
    constexpr int TOGETHER = 8;  // loads in flight
    Total total;
    for (int first = 0; first < item.cut.pieces; first += TOGETHER) {
      Vec<float, 4> quads[TOGETHER], weights[TOGETHER];
      UNROLL for (int i = 0; i < TOGETHER; ++i) {
        const Partial* found = partial(min(first + i, item.cut.pieces - 1), at / QUADS);
        quads[i] = load_fresh(&found->quads[at % QUADS]), weights[i] = load_fresh(&found->weights);
      }
      UNROLL for (int i = 0; i < TOGETHER; ++i)
        total.add(quads[i], first + i < item.cut.pieces ? weights[i][0] : -INF, weights[i][1]);
    }
    total.store_result(out + first_row * HEAD_DIM + at * 4, out_factor, group_log_sums + first_row + at / QUADS);
  }
}
