// Expands a step's table of sequences into its tokens. One thread a token, padding included.
#include "common.cuh"

// SequenceField in ops/types.py.
struct Sequence { int row, query_start, position, length, source, shared; };

extern "C" __global__ void
unpack(const Sequence* sequences, int count, int decodes, const int* tokens, const int* groups_in, int group_count,
       const int* last, const int* block_table, int table_width, int block_size, int padded_tokens, int* counts,
       int* token_ids, int* positions, int* slots, int* rows, int* query_starts, int* seq_lens, int* groups,
       int* shared_lens) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= padded_tokens) return;
  const Sequence final = sequences[count - 1];
  const int total = final.query_start + final.length - final.position;

  if (i == 0) {
    counts[0] = decodes;
    counts[1] = count - decodes;
    counts[2] = group_count;
    query_starts[count] = total;
  }
  if (i < group_count)
    UNROLL for (int field = 0; field < 3; ++field) groups[3 * i + field] = groups_in[3 * i + field];
  if (i < count) {
    const Sequence sequence = sequences[i];
    rows[i] = sequence.row;
    query_starts[i] = sequence.query_start;
    seq_lens[i] = sequence.length;
    if (i < decodes) shared_lens[i] = sequence.shared;
  }

  if (i >= total) {
    token_ids[i] = positions[i] = 0;
    slots[i] = -1;
    return;
  }
  int low = min(i, decodes), high = i < decodes ? i : count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (sequences[middle].query_start <= i) low = middle;
    else high = middle - 1;
  }
  const Sequence owner = sequences[low];
  const int offset = i - owner.query_start, position = owner.position + offset;
  token_ids[i] = owner.source < 0 ? last[owner.row] : tokens[owner.source + offset];
  positions[i] = position;
  slots[i] = block_table[i64(owner.row) * table_width + position / block_size] * block_size + position % block_size;
}
