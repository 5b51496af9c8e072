// Copies KV blocks: blockIdx.x is the pair of ids and blockIdx.y the layer. Sizes count units of 16 bytes.
#include "common.cuh"

using Unit = Vec<u32, 4>;

extern "C" __global__ void
copy_blocks(const Unit* source, int source_blocks, const int* source_ids, Unit* target, int target_blocks,
            const int* target_ids, int block_units) {
  constexpr int AHEAD = 4;
  const int id = source_ids[blockIdx.x];
  if (id < 0) return;
  source += (i64(blockIdx.y) * source_blocks + id) * block_units;
  target += (i64(blockIdx.y) * target_blocks + target_ids[blockIdx.x]) * block_units;
  for (int first = threadIdx.x; first < block_units; first += AHEAD * blockDim.x) {
    Unit units[AHEAD];
    UNROLL for (int n = 0; n < AHEAD; ++n)
      if (first + n * blockDim.x < block_units) units[n] = source[first + n * blockDim.x];
    UNROLL for (int n = 0; n < AHEAD; ++n)
      if (first + n * blockDim.x < block_units) target[first + n * blockDim.x] = units[n];
  }
}
