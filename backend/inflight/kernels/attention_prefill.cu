// Attention for chunks, and for groups of decodes over their shared keys, by mma.sync on sm_80 and later.
// Each warp has 16 query rows; all of them read the same tiles of keys and values.
#include "attention_prefill.cuh"
#include "attention_warp.cuh"

struct Shared {
  u8 tiles[2][KEYS * TOKEN_BYTES];
  Staging staging[WARPS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Each warp copies one side of 16 tokens at a time.
INLINE void fetch(const Prefill& prefill, const Task& task, int first_key, u8* tile) {
  for (int part = warp_id(); part < KEYS / 8; part += WARPS) {
    const int row = part / 2 * 16, key = first_key + row, valid = task.item.length - key;
    const int block = prefill.table[task.item.table + min(key, task.item.length - 1) / BLOCK_SIZE];
    const u8* head = prefill.cache + head_offset(block, task.head);
    copy_side<KEYS>(shared_address(tile), row, head, key % BLOCK_SIZE, part % 2, valid);
  }
  commit_copies();
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) attention_prefill(PREFILL_PARAMETERS) {
  extern __shared__ __align__(128) Shared memory[];
  const Prefill prefill{PREFILL_ARGUMENTS};
  const int warp = warp_id();
  for (int round = 0;;) {
    const Task task = prefill.next_task(round);
    if (task.keys.tiles == 0) return;
    __syncthreads();
    fetch(prefill, task, task.keys.first, memory->tiles[0]);

    WarpAttention<2> attention;
    UNROLL for (int h = 0; h < 2; ++h) {
      const int row = warp * 16 + 8 * h + lane_id() / 4;
      attention.set_row(h, q + task.offset(row, q_stride), task.item.last_key(row));
    }
    const int warp_last = warp * 16 < task.item.rows ? task.item.last_key(warp * 16 + 15) : -1;
    for (int tile = 0, key = task.keys.first; tile < task.keys.tiles; ++tile, key += KEYS) {
      await_copies<0>();
      __syncthreads();
      if (tile + 1 < task.keys.tiles) fetch(prefill, task, key + KEYS, memory->tiles[(tile + 1) % 2]);
      if (key <= warp_last) attention.attend<KEYS>(memory->tiles[tile % 2], key, window, scale);
    }
    prefill.finish<NARROW>(task, warp, attention.softmax, attention.out, memory->staging[warp]);
  }
}
