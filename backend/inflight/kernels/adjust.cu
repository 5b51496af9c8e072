// Turns logits of type DTYPE into float32 scores: bias, penalties, then a mask. blockIdx.x is the row of scores.
#include "common.cuh"

constexpr int VEC = 8, MAX_COUNT = 32767;

// AdjustField in ops/types.py.
struct Rule { int source, bias, mask, counts, new_token; float repetition, presence, frequency; };

// All rows are `stride` wide, a multiple of VEC; what lies past the vocabulary is computed and never read.
extern "C" __global__ void
adjust(const DTYPE* logits, int stride, int vocab_size, const Rule* rules, const float* biases, short* counts,
       const u8* masks, int mask_bytes, float* out) {
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * VEC;
  if (first >= vocab_size) return;
  const Rule rule = rules[blockIdx.x];
  const auto given = load<VEC>(logits + i64(rule.source) * stride + first);
  float scores[VEC];
  UNROLL for (int i = 0; i < VEC; ++i) scores[i] = given[i];

  if (rule.bias >= 0) {
    const auto bias = load<VEC>(biases + i64(rule.bias) * stride + first);
    UNROLL for (int i = 0; i < VEC; ++i) scores[i] += bias[i];
  }
  if (rule.counts >= 0) {
    short* const mine = counts + i64(rule.counts) * stride + first;
    const auto seen = load<VEC>(mine);
    UNROLL for (int i = 0; i < VEC; ++i) {
      int count = seen.at[i];
      if (first + i == rule.new_token) mine[i] = count = min(count + 1, MAX_COUNT);
      if (count == 0) continue;
      const float repeated = scores[i] < 0.0f ? scores[i] * rule.repetition : scores[i] / rule.repetition;
      scores[i] = repeated - rule.presence - rule.frequency * count;
    }
  }
  if (rule.mask >= 0) {
    const u32 allowed = masks[i64(rule.mask) * mask_bytes + first / 8];
    UNROLL for (int i = 0; i < VEC; ++i) scores[i] = allowed >> i & 1 ? scores[i] : -INF;
  }
  store(out + i64(blockIdx.x) * stride + first, scores);
}
