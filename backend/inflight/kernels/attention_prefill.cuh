// What the two prefill kernels share: the order of work, and the way from accumulators to the output.
// Macros: OUT, WARPS (those that hold 16 query rows each), KEYS (in a tile), SHARED_BYTES.
#pragma once
#include "attention_softmax.cuh"
#include "attention_work.cuh"
#include "kv_cache.cuh"

constexpr int ROWS = WARPS * 16;
using Accumulators = float[HEAD_DIM / 8][4];

// A warp's result for one piece, lane by lane, already divided by the sum of its weights.
struct WarpPartial {
  Vec<u32, 4> values[HEAD_DIM / 16][32];
  Vec<float, 4> log_sums[32];
};

// Eight rows on their way out. The padding keeps them in different banks.
struct alignas(16) Staging {
  u8 rows[8][HEAD_DIM * 2 + 16];
};

// An item for one KV head, under this layer's window.
struct Task {
  PrefillItem item;
  KeyRange keys;  // no tiles: the block's work is done
  int head;

  // Where a row lies in a matrix with a line of `stride` elements for each token and `width` for each head.
  INLINE i64 offset(int index, int stride, int width = HEAD_DIM) const {
    const u32 row = item.row(index);
    return i64(item.token + row / GROUP) * stride + (head * GROUP + row % GROUP) * width;
  }
};

#define PREFILL_PARAMETERS                                                                                        \
  const COMPUTE *q, int q_stride, const u8 *cache, const int *table, OUT *out, float scale, float out_factor,     \
      int window, COMPUTE *group_out, float *group_log_sums, const PrefillItem *items, u32 *arrivals,             \
      WarpPartial *partials
#define PREFILL_ARGUMENTS \
  q, q_stride, cache, table, out, scale, out_factor, window, group_out, group_log_sums, items, arrivals, partials

struct Prefill {
  const COMPUTE* q;
  int q_stride;
  const u8* cache;
  const int* table;
  OUT* out;
  float scale, out_factor;
  int window;
  COMPUTE* group_out;
  float* group_log_sums;
  const PrefillItem* items;
  u32* arrivals;
  WarpPartial* partials;

  // Items come longest first, and are dealt to the blocks forwards and backwards in turn, which evens out their loads.
  INLINE Task next_task(int& round) const {
    for (;;) {
      const u32 index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      ++round;
      Task task{items[index / KV_HEADS], {}, int(index % KV_HEADS)};
      if (task.item.length == 0) return task;
      if (task.item.is_group() && window != NO_WINDOW) continue;  // the decode kernel reads the whole window
      const int begin = max(task.item.last_key(0) + 1 - window, 0) & -BLOCK_SIZE;
      task.keys = share_of_keys<KEYS>(begin, task.item.last_key(ROWS - 1) + 1, task.item.cut);
      if (task.keys.tiles) return task;
    }
  }

  // Stores a warp's 16 rows, once all their pieces are in.
  template <bool INTERLEAVED>
  INLINE void finish(const Task task, int warp, Softmax<2> softmax, Accumulators& sums, Staging& staging) const {
    if (warp * 16 >= task.item.rows) return;
    softmax.gather();
    if (task.item.cut.pieces > 1 && !merge(task, warp, softmax.rows, sums)) return;
    UNROLL for (int h = 0; h < 2; ++h) {
      const int first = warp * 16 + 8 * h;
      const float inverse = softmax.rows[h].inverse();
      if (task.item.is_group()) {
        store_rows<INTERLEAVED>(group_out, task, first, sums, h, inverse, staging);
        group_log_sums[task.offset(first + lane_id() / 4, HEADS, 1)] = softmax.rows[h].log_sum();
      } else {
        if (SINKS) group_log_sums[task.offset(first + lane_id() / 4, HEADS, 1)] = softmax.rows[h].log_sum();
        store_rows<INTERLEAVED>(out, task, first, sums, h, inverse * out_factor, staging);
      }
    }
  }

 private:
  // Leaves this piece's result. For the last piece, replaces it by that of all pieces and returns true.
  INLINE bool merge(const Task& task, int warp, Weights (&rows)[2], Accumulators& sums) const {
    const Cut cut = task.item.cut;
    const u32 lane = lane_id();
    const auto place = [&](int piece) { return ((cut.slot + piece) * KV_HEADS + task.head) * WARPS + warp; };
    WarpPartial& mine = partials[place(cut.piece)];
    const float inverse[2] = {rows[0].inverse(), rows[1].inverse()};
    UNROLL for (int j = 0; j < HEAD_DIM / 16; ++j) {
      float values[8];
      UNROLL for (int i = 0; i < 8; ++i) values[i] = sums[2 * j + i / 4][i % 4] * inverse[i / 2 % 2];
      store(reinterpret_cast<COMPUTE*>(&mine.values[j][lane]), values);
    }
    mine.log_sums[lane] = {rows[0].log_sum(), rows[1].log_sum()};
    __syncwarp();
    const bool last = lane == 0 && arrives_last(arrivals + place(0), cut.pieces);
    __syncwarp();
    if (!__any_sync(ALL_LANES, last)) return false;

    clear(sums);
    rows[0] = rows[1] = {};
    _Pragma("unroll 2") for (int piece = 0; piece < cut.pieces; ++piece) {
      const WarpPartial& found = partials[place(piece)];
      const auto log_sums = load_fresh(&found.log_sums[lane]);
      const Weights::Factors factors[2] = {rows[0].absorb(log_sums[0], 1.0f), rows[1].absorb(log_sums[1], 1.0f)};
      UNROLL for (int j = 0; j < HEAD_DIM / 16; ++j) {
        const auto values = load_fresh(reinterpret_cast<const Vec<COMPUTE, 8>*>(&found.values[j][lane]));
        UNROLL for (int i = 0; i < 8; ++i) {
          float& sum = sums[2 * j + i / 4][i % 4];
          sum = sum * factors[i / 2 % 2].mine + values[i] * factors[i / 2 % 2].other;
        }
      }
    }
    return true;
  }

  // Eight rows go through shared memory, so that they reach global memory in whole lines. Rows past the tile's end
  // are copies of its last one and land on it, which is cheaper than a branch.
  template <bool INTERLEAVED, class T>
  static INLINE void store_rows(T* to, const Task& task, int first, const Accumulators& sums, int h, float factor,
                                Staging& staging) {
    constexpr int CHUNKS = HEAD_DIM * sizeof(T) / 16;
    for_each_pair<INTERLEAVED>(sums, h, [&](int column, float low, float high) {
      const u32 pair = pack2<T>(low * factor, high * factor);
      u8* at = staging.rows[lane_id() / 4] + column * sizeof(T);
      if constexpr (sizeof(T) == 1) *reinterpret_cast<u16*>(at) = pair;
      else *reinterpret_cast<u32*>(at) = pair;
    });
    __syncwarp();
    constexpr int LINES = ceil_div(CHUNKS, 8);
    const int row = lane_id() / 8, chunk = lane_id() % 8;
    const auto exists = [&](int line) { return CHUNKS % 8 == 0 || line * 8 + chunk < CHUNKS; };
    Vec<u32, 4> chunks[2][LINES];
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int line = 0; line < LINES; ++line)
        if (exists(line))
          chunks[i][line] = reinterpret_cast<const Vec<u32, 4>*>(staging.rows[row + 4 * i])[line * 8 + chunk];
    UNROLL for (int i = 0; i < 2; ++i) {
      auto* lines = reinterpret_cast<Vec<u32, 4>*>(to + task.offset(first + row + 4 * i, HEADS * HEAD_DIM)) + chunk;
      UNROLL for (int line = 0; line < LINES; ++line)
        if (exists(line)) lines[line * 8] = chunks[i][line];
    }
    __syncwarp();
  }
};
