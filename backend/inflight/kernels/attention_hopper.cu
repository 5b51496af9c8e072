// Attention for chunks, and for groups of decodes over their shared keys, by wgmma on sm_90a. Heads of 64 or 128.
//
// One warpgroup loads: two warps bring q and keys, two bring values. The others compute, 64 query rows each. They take
// turns at the tensor cores, and each multiplies one tile's values while it takes the softmax of the next. That
// pipeline runs on from one task into the next. Macro: STAGES.
#include "attention_prefill.cuh"
#include "hopper.cuh"
#include "kv_read.cuh"

static_assert(KEYS == 4 * BLOCK_SIZE);
constexpr int TEAMS = WARPS / 4;  // the warpgroups that compute
// An 8-bit cache passes through the loaders' registers to be widened.
constexpr int LOADER_REGISTERS = NARROW ? 104 : TEAMS == 2 ? 56 : 32;
constexpr int TEAM_REGISTERS = NARROW ? 200 : TEAMS == 2 ? 224 : 160;
static_assert(TEAMS == 2 || !NARROW);

using Wide = Swizzled<HEAD_DIM * 2>;
using Matrix = Operand<Wide::ROW_BYTES>;
constexpr int WIDE_BLOCK_BYTES = BLOCK_SIZE * Wide::ROW_BYTES;

struct Shared {
  u8 q[2][ROWS * Wide::ROW_BYTES];
  u8 tiles[2][STAGES][KEYS * Wide::ROW_BYTES];  // by side
  Staging staging[WARPS];
  Task tasks[4];  // a task is still being stored when the q of the third after it is loaded
  Ring<2> q_ring;
  Ring<STAGES> rings[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One side of a block of a 16-bit cache. It is copied as it lies.
struct CopiedBlock {
  const u8* from;
  int valid;

  INLINE void read(const u8* head, int side, int valid_rows) { from = head + rows_offset(side), valid = valid_rows; }
  INLINE void write(u8* to, Barrier& filled) const {
    if (valid < BLOCK_SIZE) {
      _Pragma("unroll 1") for (int row = 0; row < BLOCK_SIZE; row += 8)
        copy_rows<8>(shared_address(to) + row * ROW_BYTES, from + row * ROW_BYTES, valid - row);
    } else if (lane_id() == 0) {
      filled.include_bulk_copy(shared_address(to), from, WIDE_BLOCK_BYTES);
    }
  }
  // Called on the later of a warp's blocks, which is short if any is.
  INLINE void complete() const {
    if (valid >= BLOCK_SIZE) return;
    commit_copies();
    await_copies<0>();
    fence_async_proxy();
  }
};

// One side of a block of an 8-bit cache. Four lanes share a row, which keeps the stores free of bank conflicts.
struct WidenedBlock {
  static constexpr int OCTETS = BLOCK_SIZE / 8, RUNS = HEAD_DIM / 64;
  Vec<u32, 4> chunks[OCTETS][RUNS];
  float scale;  // of row `lane`

  INLINE void read(const u8* head, int side, int valid) {
    const int row = lane_id() / 4;
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const u8* from = head + rows_offset(side) + Layout::offset(row, run * 4 + lane_id() % 4);
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        chunks[octet][run] = {};
        if (octet * 8 + row < valid)
          chunks[octet][run] = load_fresh(reinterpret_cast<const Vec<u32, 4>*>(from + octet * 8 * ROW_BYTES));
      }
    }
    scale = int(lane_id()) < valid ? token_scale(head, side, lane_id()) : 0.0f;
  }
  INLINE void write(u8* to, Barrier&) const {
    const int row = lane_id() / 4;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      const u32 scales = TOKEN_SCALES ? __shfl_sync(ALL_LANES, pack2<f16>(scale, scale), octet * 8 + row) : 0;
      UNROLL for (int i = 0; i < 2 * RUNS; ++i) {
        const u32 low = chunks[octet][i / 2].at[i % 2 * 2], high = chunks[octet][i / 2].at[i % 2 * 2 + 1];
        u8* at = to + Wide::offset(row, lane_id() % 4 * 2 + i % 2) + Wide::offset(octet * 8, i / 2 * 8);
        *reinterpret_cast<Vec<u32, 4>*>(at) = {widen<false>(low, scales), widen<true>(low, scales),
                                               widen<false>(high, scales), widen<true>(high, scales)};
      }
    }
  }
  INLINE void complete() const { fence_async_proxy(); }
};

// Two warps hand a task and its q to the teams.
INLINE void announce(const Prefill& prefill, Shared& memory, const Task& task, u32 number) {
  Barrier& filled = memory.q_ring.claim(number);
  if (threadIdx.x == 0) memory.tasks[number % 4] = task;
  if (task.keys.tiles) {
    const u32 first = threadIdx.x / 8, chunk = threadIdx.x % 8;
    u32 to = shared_address(memory.q[number % 2]) + Wide::offset(first, chunk);
    _Pragma("unroll 2") for (int row = first; row < ROWS; row += 8, to += 8 * Wide::ROW_BYTES) {
      const COMPUTE* from = prefill.q + task.offset(row, prefill.q_stride) + chunk * 8;
      UNROLL for (int panel = 0; panel < HEAD_DIM / 64; ++panel) copy_async(to + panel * 1024, from + panel * 64);
    }
    filled.include_copies();
  }
  filled.arrive();
}

// Each warp brings two of a tile's four blocks.
template <class Block> INLINE void load_tiles(const Prefill& prefill, Shared& memory, int warp) {
  const int side = warp / 2, first_block = warp % 2 * 2;
  u32 use = 0;
  for (int round = 0, number = 0;; ++number) {
    const Task task = prefill.next_task(round);
    const int length = task.item.length;
    int key = task.keys.first + first_block * BLOCK_SIZE;
    const auto look_up = [&] {
      const int mine = key + lane_id() % 2 * BLOCK_SIZE;
      return mine < length ? prefill.table[task.item.table + u32(mine) / BLOCK_SIZE] : 0;
    };
    int ids = look_up();
    if (side == KEY) announce(prefill, memory, task, number);
    if (task.keys.tiles == 0) return;
    for (int left = task.keys.tiles; left > 0; --left, ++use) {
      Block blocks[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        const u8* head = prefill.cache + head_offset(__shfl_sync(ALL_LANES, ids, i), task.head);
        blocks[i].read(head, side, length - key - i * BLOCK_SIZE);
      }
      key += KEYS;
      ids = look_up();
      Barrier& filled = memory.rings[side].claim(use);
      UNROLL for (int i = 0; i < 2; ++i)
        blocks[i].write(memory.tiles[side][use % STAGES] + (first_block + i) * WIDE_BLOCK_BYTES, filled);
      blocks[1].complete();
      __syncwarp();
      filled.arrive_as_warp();
    }
  }
}

// The first step of a block has no values to add, and the last has no keys to score.
enum Step { FIRST, WITHIN_TASK, BETWEEN_TASKS, LAST };

struct Team {
  const Prefill& prefill;
  Shared& memory;
  const int warp;
  u32 number = 0, use = 0;  // of the task, and of the tile to be scored next
  int key, left;
  Sight<2> sight;
  Softmax<2> softmax;
  u32 weights[KEYS / 16][4];
  Accumulators out;

  INLINE void run() {
    if (!open_task()) return;
    if (warp / 4 == TEAMS - 1) pass_turn();
    clear(out);
    step<FIRST>();
    for (;;) {
      while (left) step<WITHIN_TASK>();
      const Softmax<2> ended = softmax;
      ++number;
      const bool more = open_task();
      if (more) step<BETWEEN_TASKS>();
      else step<LAST>();
      prefill.finish<false>(memory.tasks[(number - 1) % 4], warp, ended, out, memory.staging[warp]);
      if (!more) return;
      clear(out);
    }
  }

  INLINE bool open_task() {
    memory.q_ring.await(number);
    fence_async_proxy();
    const Task& task = memory.tasks[number % 4];
    key = task.keys.first, left = __shfl_sync(ALL_LANES, task.keys.tiles, 0);
    UNROLL for (int h = 0; h < 2; ++h) sight.last[h] = task.item.last_key(warp * 16 + 8 * h + lane_id() / 4);
    softmax = {};
    if (left) memory.rings[KEY].await(use);
    return left;
  }

  // Barrier 0 belongs to __syncthreads.
  INLINE void await_turn() const { sync_named<256>(1 + warp / 4); }
  INLINE void pass_turn() const { arrive_named<256>(1 + (warp / 4 + 1) % TEAMS); }

  // Turns the next tile's keys into weights, and adds the values of the tile before it to the output.
  template <Step STEP> INLINE void step() {
    constexpr bool SCORE = STEP != LAST, ADD = STEP != FIRST;
    float scores[KEYS / 8][4];
    await_turn();
    if constexpr (SCORE) start_scores(scores);
    if constexpr (ADD) start_values();
    pass_turn();
    bool raised;
    if constexpr (SCORE) {
      await_products<ADD>();
      pin(scores);
      memory.rings[KEY].release(use);
      if (--left == 0) memory.q_ring.release(number);
      // New highs come mostly with the first keys and the nearest. Between them, it is cheaper to try the old top.
      raised = sight.mask(scores, key, prefill.window) || STEP != WITHIN_TASK;
      if (raised) softmax.raise(scores, prefill.scale);
      // Placed here, this loop also stops ptxas from moving the wait below ahead of the work above.
      if (left) memory.rings[KEY].await(use + 1);
    }
    if constexpr (ADD) {
      await_products<0>();
      pin(out), pin(weights);
      memory.rings[VALUE].release(use - 1);
    }
    if constexpr (SCORE) {
      _Pragma("unroll 1") for (;; raised = true) {
        if (STEP == WITHIN_TASK && raised) softmax.rescale(out);
        if (softmax.weigh(scores, weights, prefill.scale, raised)) break;
        softmax.raise(scores, prefill.scale);
      }
      key += KEYS, ++use;
    }
  }

  INLINE void start_scores(float (&scores)[KEYS / 8][4]) const {
    const Matrix q(memory.q[number % 2] + warp / 4 * 64 * Wide::ROW_BYTES), keys(memory.tiles[KEY][use % STAGES]);
    begin_products();
    product_with_transpose<false>(scores, q.columns(0), keys.columns(0));
    UNROLL for (int i = 1; i < HEAD_DIM / 16; ++i) product_with_transpose<true>(scores, q.columns(i), keys.columns(i));
    commit_products();
  }

  INLINE void start_values() {
    const Matrix values(memory.tiles[VALUE][(use - 1) % STAGES]);
    memory.rings[VALUE].await(use - 1);
    pin(out), pin(weights);
    begin_products();
    UNROLL for (int i = 0; i < KEYS / 16; ++i) add_product(out, weights[i], values.rows(i));
    commit_products();
  }
};

extern "C" __global__ void __launch_bounds__((WARPS + 4) * 32, 1) attention_hopper(PREFILL_PARAMETERS) {
  extern __shared__ __align__(1024) Shared memory[];
  const Prefill prefill{PREFILL_ARGUMENTS};
  if (threadIdx.x == 0) {
    memory->q_ring.init(64, WARPS);
    memory->rings[KEY].init(2, WARPS);
    memory->rings[VALUE].init(2, WARPS);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = warp_id();
  if (warp < 4) {
    shrink_registers<LOADER_REGISTERS>();
    if constexpr (NARROW) load_tiles<WidenedBlock>(prefill, *memory, warp);
    else load_tiles<CopiedBlock>(prefill, *memory, warp);
  } else {
    grow_registers<TEAM_REGISTERS>();
    Team{prefill, *memory, warp - 4}.run();
  }
}
