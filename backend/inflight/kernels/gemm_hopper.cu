// x @ weight.T on sm_90a, with the work that follows it done before the product leaves the registers.
// GATED stores FUNCTION(x @ gate.T) * (x @ up.T); otherwise the product is added to the output.
// Macros: DTYPE (the output's type), COMPUTE (the operands'), FP8, DEPTH (their columns), WIDTH (the output's), STAGES.
//
// A cluster of two blocks takes 256 rows of x and 256 of the weight at a time; each block loads half of the weight's
// rows for both. In a block one thread loads, and two warpgroups multiply 64 rows each. Blocks stay until all is done.
#include "functions.cuh"
#include "hopper.cuh"

constexpr int ROWS = 128, HALF = 128, SLICE_BYTES = 128;  // a stage holds this much of each row
constexpr int SLICE = SLICE_BYTES / sizeof(COMPUTE), SLICES = ceil_div(DEPTH, SLICE);
constexpr int COLUMNS = GATED ? HALF : 2 * HALF, COLUMN_TILES = WIDTH / COLUMNS;
constexpr int WARPS = 8, BOX_COLUMNS = 64;
// Tiles go through this many rows of x before they move to the next columns, which keeps those rows in L2.
constexpr int BAND = 8;

struct alignas(64) TensorMap { u64 opaque[16]; };

struct Stage { u8 x[ROWS * SLICE_BYTES], weight[2][HALF * SLICE_BYTES]; };

struct Shared {
  Stage stages[STAGES];
  u8 boxes[WARPS][2][16 * BOX_COLUMNS * sizeof(DTYPE)];
  Ring<STAGES> ring;
};

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Calls work(first row, first column of the output) for this block's tiles.
template <class Work> INLINE void each_tile(int tokens, Work work) {
  const int row_tiles = ceil_div(tokens, 2 * ROWS);
  for (int tile = blockIdx.x / 2; tile < row_tiles * COLUMN_TILES; tile += gridDim.x / 2) {
    const int first = tile / (BAND * COLUMN_TILES) * BAND, within = tile % (BAND * COLUMN_TILES);
    const int height = min(BAND, row_tiles - first);
    work(((first + within % height) * 2 + blockIdx.x % 2) * ROWS, within / height * COLUMNS);
  }
}

// The weight's first row in one half of a tile.
INLINE int weight_row(int column, int half) { return column + half * (GATED ? WIDTH : HALF); }

INLINE void load_slices(Shared& memory, const TensorMap& x, const TensorMap& weight, int tokens) {
  const int half = blockIdx.x % 2;
  u32 use = 0;
  each_tile(tokens, [&](int row, int column) {
    for (int slice = 0; slice < SLICES; ++slice, ++use) {
      Stage& stage = memory.stages[use % STAGES];
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%3], [%4, {%2, %5}], [%0];\n"
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%6], [%7, {%2, %8}], [%0], %9;" ::"r"(shared_address(&memory.ring.claim(use))),
          "n"(int(sizeof(Stage))), "r"(slice * SLICE), "r"(shared_address(stage.x)), "l"(&x), "r"(row),
          "r"(shared_address(stage.weight[half])), "l"(&weight), "r"(weight_row(column, half)), "h"(u16(3))
          : "memory");
    }
  });
}

// Both blocks' loaders write into a stage, so both hear that it is free.
INLINE void release_in_cluster(Shared& memory, u32 use) {
  if (lane_id() < 2)
    asm volatile("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(shared_address(&memory.ring.freed[use % STAGES])),
                 "r"(lane_id())
                 : "memory");
}

#define EACH_128(m) EACH_64(m), EACH_16(m, 16), EACH_16(m, 20), EACH_16(m, 24), EACH_16(m, 28)
#define FIRST_128                                                                                                \
  FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, "   \
           "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, "   \
           "%102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "    \
           "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#if FP8
#define WIDE_PRODUCT "k32.f32" OPERAND_TYPES " {" FIRST_128 "}, %128, %129, add, 1, 1;"
#else
#define WIDE_PRODUCT "k16.f32" OPERAND_TYPES " {" FIRST_128 "}, %128, %129, add, 1, 1, 0, 0;"
#endif

// c[64 x 256] = a b^T over 32 bytes of their rows, added to c if `add`
INLINE void wide_product(float (&c)[32][4], u64 a, u64 b, int add) {
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\nwgmma.mma_async.sync.aligned.m64n256" WIDE_PRODUCT "\n}"
               : EACH_128("+f")
               : "l"(a), "l"(b), "r"(add));
}

// A warp's 16 rows of one box, from eight fragments. The copy engine drops rows past the end.
INLINE void store_box(u8* box, const u32 (&packed)[8][2], const TensorMap& out, int row, int column) {
  if (lane_id() == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
  __syncwarp();
  UNROLL for (int j = 0; j < 8; j += 2) {
    const u32 at = shared_address(box) + lane_id() % 16 * 128 + ((j + lane_id() / 16) ^ lane_id() % 8) * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(packed[j][0]),
                 "r"(packed[j][1]), "r"(packed[j + 1][0]), "r"(packed[j + 1][1])
                 : "memory");
  }
  fence_async_proxy();
  __syncwarp();
  if (lane_id() == 0)
    asm volatile(
#if GATED
        "cp.async.bulk.tensor.2d.global.shared::cta"
#else
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add"
#endif
        ".bulk_group [%0, {%1, %2}], [%3];\ncp.async.bulk.commit_group;" ::"l"(&out),
        "r"(column), "r"(row), "r"(shared_address(box))
        : "memory");
}

INLINE void multiply(Shared& memory, const TensorMap& out, const float* row_scales, const float* col_scale, int tokens, int warp) {
  u32 use = 0;
  float c[32][4];
  each_tile(tokens, [&](int row, int column) {
    row += warp * 16;
    float by_row[2];
    Vec<float, 2> by_column[32];
    if constexpr (FP8) {
      UNROLL for (int h = 0; h < 2; ++h)
        by_row[h] = row_scales ? row_scales[min(row + 8 * h + int(lane_id()) / 4, tokens - 1)] : 1.0f;
      UNROLL for (int j = 0; j < 32; ++j)
        by_column[j] = load<2>(col_scale + weight_row(column, j / 16) + j % 16 * 8 + lane_id() % 4 * 2);
    }

    _Pragma("unroll 1") for (int slice = 0; slice < SLICES; ++slice, ++use) {
      const Stage& stage = memory.stages[use % STAGES];
      const Operand<SLICE_BYTES> a(stage.x + warp / 4 * 64 * SLICE_BYTES), b(stage.weight);
      memory.ring.await(use);
      begin_products();
      UNROLL for (int i = 0; i < 4; ++i) wide_product(c, a.columns(i), b.columns(i), slice | i);
      commit_products();
      await_products<1>();
      if (slice) release_in_cluster(memory, use - 1);
    }
    await_products<0>();
    pin(c);
    release_in_cluster(memory, use - 1);

    const auto product = [&](int j, int i) { return FP8 ? c[j][i] * by_row[i / 2] * by_column[j][i % 2] : c[j][i]; };
    const auto result = [&](int j, int i) {
      if constexpr (GATED) return FUNCTION(product(j, i)) * product(j + 16, i);
      else return product(j, i);
    };
    UNROLL for (int box = 0; box < COLUMNS / BOX_COLUMNS; ++box) {
      u32 packed[8][2];
      UNROLL for (int j = 0; j < 8; ++j)
        UNROLL for (int h = 0; h < 2; ++h) packed[j][h] = pack2<DTYPE>(result(8 * box + j, 2 * h), result(8 * box + j, 2 * h + 1));
      store_box(memory.boxes[warp][box % 2], packed, out, row, column + box * BOX_COLUMNS);
    }
  });
  if (lane_id() == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(128 + 32 * WARPS, 1)
gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const __grid_constant__ TensorMap out,
     const float* row_scales, const float* col_scale, int tokens) {
  extern __shared__ __align__(1024) u8 shared[];
  Shared& memory = *reinterpret_cast<Shared*>(shared);
  if (threadIdx.x == 0) {
    memory.ring.init(1, 2 * WARPS);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  sync_cluster();
  const int warp = warp_id();
  if (warp < 4) {
    shrink_registers<40>();
    if (threadIdx.x == 0) load_slices(memory, x, weight, tokens);
  } else {
    grow_registers<232>();
    multiply(memory, out, row_scales, col_scale, tokens, warp - 4);
  }
  __syncwarp();
  sync_cluster();  // the other block may still signal this one's barriers
}
