// Divides a step's attention into the items of attention_work.cuh. Block 0 plans the decodes, block 1 the prefill.
// Macros: HEADS, KV_HEADS, THREADS, and the prefill kernel's ROWS and KEYS and MAX_ROUNDS.
#include "attention_work.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
// One block merges an item's pieces, which bounds how many are of use.
constexpr int MAX_DECODE_PIECES = 64, MAX_PREFILL_PIECES = 32;

struct Size {
  int cost, pieces;
};

INLINE int sum_before(int value) {
  __shared__ int warp_sums[THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
  UNROLL for (int offset = 1; offset < 32; offset *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, sum, offset);
    if (lane >= offset) sum += below;
  }
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  return sum - value + warp_reduce(lane < warp ? warp_sums[lane] : 0, Sum());
}

// Writes the pieces of `count` items, the longest first so that short ones fill the gaps at the end, and returns their
// number. It is a counting sort, with one bucket for each thread.
template <class Item, class SizeOf, class ItemAt>
INLINE int lay_out(Item* items, int count, SizeOf size_of, ItemAt item_at) {
  __shared__ int starts[THREADS], slots;
  int longest = 1;
  for (int i = threadIdx.x; i < count; i += THREADS) longest = max(longest, size_of(i).cost / size_of(i).pieces);
  starts[threadIdx.x] = 0;
  if (threadIdx.x == 0) slots = 0;
  const float buckets_per_cost = (THREADS - 1.0f) / block_reduce<THREADS>(longest, Max());
  const auto bucket = [&](Size size) { return starts + THREADS - 1 - int(size.cost / size.pieces * buckets_per_cost); };

  for (int i = threadIdx.x; i < count; i += THREADS) atomicAdd(bucket(size_of(i)), size_of(i).pieces);
  __syncthreads();
  starts[threadIdx.x] = sum_before(starts[threadIdx.x]);
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const Size size = size_of(i);
    Item item = item_at(i), *to = items + atomicAdd(bucket(size), size.pieces);
    item.cut = {0, short(size.pieces), size.pieces > 1 ? atomicAdd(&slots, size.pieces) : 0};
    for (; item.cut.piece < size.pieces; ++item.cut.piece) *to++ = item;
  }
  __syncthreads();
  return starts[THREADS - 1];
}

struct Sequences {
  int decodes, chunks, groups;
  const int *__restrict__ rows, *__restrict__ query_starts, *__restrict__ seq_lens;
  const int *__restrict__ group_table, *__restrict__ shared_lens;
  int table_stride;

  INLINE int table(int sequence) const { return rows[sequence] * table_stride; }
  INLINE int shared(int decode) const { return groups ? shared_lens[decode] : 0; }
};

// `wave` items fill the card. Pieces add at most `wave` items, and take at most 2 * `wave` slots.
INLINE void plan_decodes(const Sequences& batch, DecodeItem* items, int capacity, int wave) {
  constexpr int MIN_PIECE = 128;
  const auto keys = [&](int decode) { return batch.seq_lens[decode] - batch.shared(decode); };
  i64 total = 0;
  for (int i = threadIdx.x; i < batch.decodes; i += THREADS) total += keys(i);
  total = block_reduce<THREADS>(total, Sum());
  const int share = max(int((total + wave - 1) / wave), 1);
  const auto size_of = [&](int decode) {
    // Rounding down keeps similar sequences within one wave. Those that stand out would end last, and round up.
    const int cost = keys(decode);
    const int wanted = i64(cost) * batch.decodes > total + total / 4 ? ceil_div(cost, share) : cost / share;
    return Size{cost, max(min(min(wanted, ceil_div(cost, MIN_PIECE)), MAX_DECODE_PIECES), 1)};
  };
  const int count = lay_out(items, batch.decodes, size_of, [&](int decode) {
    return DecodeItem{decode, batch.table(decode), batch.seq_lens[decode], batch.shared(decode)};
  });
  for (int i = count + threadIdx.x; i < capacity; i += THREADS) items[i] = {};
}

// Cuts every chunk and group into tiles of query rows, and returns their number.
INLINE int list_tiles(const Sequences& batch, PrefillItem* tiles) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < batch.chunks + batch.groups; i += THREADS) {
    PrefillItem tile{};
    int tokens;
    if (i < batch.chunks) {
      const int sequence = batch.decodes + i;
      tile.token = batch.query_starts[sequence], tokens = batch.query_starts[sequence + 1] - tile.token;
      tile.table = batch.table(sequence), tile.length = batch.seq_lens[sequence], tile.position = tile.length - tokens;
    } else {
      const int* group = batch.group_table + (i - batch.chunks) * 3;
      tile.token = group[0], tokens = group[1];
      tile.table = batch.table(tile.token), tile.length = tile.position = group[2];
    }
    PrefillItem* to = tiles + atomicAdd(&count, ceil_div(tokens * GROUP, ROWS));
    for (; tile.first_row < tokens * GROUP; tile.first_row += ROWS) {
      tile.rows = min(ROWS, tokens * GROUP - tile.first_row);
      *to++ = tile;
    }
  }
  __syncthreads();
  return count;
}

// Tries to cut the work into pieces that fill the `workers` blocks 1 to MAX_ROUNDS times, and keeps the cut that should
// end first, if any beats none. Pieces take at most MAX_ROUNDS * `workers` / KV_HEADS slots.
INLINE void plan_prefill(const Sequences& batch, PrefillItem* tiles, PrefillItem* items, int workers) {
  // In keys: the least that is worth a piece, and the price of starting an item, leaving a piece and merging one.
  constexpr int MIN_PIECE = 256, START = 96, LEAVE = 128, MERGE = 40;
  const int count = list_tiles(batch, tiles);
  const auto keys = [&](int tile) { return ceil_div(tiles[tile].last_key(ROWS - 1) + 1, KEYS) * KEYS; };
  i64 total = 0;
  for (int i = threadIdx.x; i < count; i += THREADS) total += keys(i);
  total = block_reduce<THREADS>(total, Sum());
  const auto size_for = [&](int tile, int rounds) {
    const int cost = keys(tile), wanted = i64(cost) * rounds * workers / (total * KV_HEADS);
    return Size{cost, max(min(min(wanted, cost / MIN_PIECE), MAX_PREFILL_PIECES), 1)};
  };

  int best = 0;
  float best_time = INF;
  for (int rounds = 0; count && rounds <= MAX_ROUNDS; ++rounds) {
    int pieces = 0, longest = 0;
    i64 work = 0;
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const Size size = size_for(i, rounds);
      const int overhead = size.pieces > 1 ? START + LEAVE + MERGE : START;
      pieces += size.pieces, work += size.cost + size.pieces * overhead;
      longest = max(longest, ceil_div(size.cost / KEYS, size.pieces) * KEYS + overhead + (size.pieces - 1) * MERGE);
    }
    pieces = block_reduce<THREADS>(pieces, Sum());
    const float mean = float(block_reduce<THREADS>(work, Sum())) / pieces;
    const float time = fmaxf(block_reduce<THREADS>(longest, Max()), ceil_div(pieces * KV_HEADS, workers) * mean);
    if (time < best_time) best = rounds, best_time = time;
  }
  const auto size_of = [&](int tile) { return size_for(tile, best); };
  const int used = lay_out(items, count, size_of, [&](int tile) { return tiles[tile]; });
  // A block stops at its first unused item, which is less than two rounds away.
  for (int i = threadIdx.x; i < ceil_div(2 * workers, KV_HEADS); i += THREADS) items[used + i] = {};
}

// `group_table` is null if the step launches nothing for groups.
extern "C" __global__ void __launch_bounds__(THREADS)
attention_plan(const int* counts, const int* rows, const int* query_starts, const int* seq_lens, const int* group_table,
               const int* shared_lens, int table_stride, u32* arrivals, int arrival_count, DecodeItem* decode_items,
               int decode_capacity, int wave, PrefillItem* tiles, PrefillItem* prefill_items,
               int workers) {
  const Sequences batch{counts[0], counts[1], group_table ? counts[2] : 0, rows, query_starts, seq_lens, group_table,
                        shared_lens, table_stride};
  if (blockIdx.x == 0) {
    for (int i = threadIdx.x; i < arrival_count; i += THREADS) arrivals[i] = 0;
    if (decode_items) plan_decodes(batch, decode_items, decode_capacity, wave);
  } else {
    plan_prefill(batch, tiles, prefill_items, workers);
  }
}
