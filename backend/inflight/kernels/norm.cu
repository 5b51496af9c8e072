// Residual add, RMSNorm or LayerNorm (CENTERED), and FP8 quantization, in one pass. One block a token.
#include "rows.cuh"

// `pending` may be null: then nothing is added. `weight` may be null: then nothing is normalised.
extern "C" __global__ void __launch_bounds__(THREADS)
add_norm(T* residual, const IN* pending, const float* row_scales, const float* col_scale, const T* pending_bias,
         const T* weight, const T* bias, float eps, Out* out, float* out_scales) {
  take_turn();
  T* const row = residual + i64(blockIdx.x) * WIDTH;
  const Scaled<IN, T> addend(pending, row_scales, col_scale, pending_bias, blockIdx.x, WIDTH);
  Vec<T, VEC> old[PIECES], gains[PIECES];
  Vec<IN, VEC> raw[PIECES];
  each_piece([&](int piece, int column) {
    old[piece] = load_once(row + column);
    if (pending) raw[piece] = load_once(addend.row + column);
    if (weight) gains[piece] = load<VEC>(weight + column);
  });

  Values values;
  float sum = 0.0f;
  each_piece([&](int piece, int column) {
    if (pending) {
      addend.apply(raw[piece], column, values[piece]);
      UNROLL for (int i = 0; i < VEC; ++i) values[piece][i] += old[piece][i];
      store(old[piece].at, values[piece]);  // the norm sees the sum as the next layer will: rounded
      *reinterpret_cast<Vec<T, VEC>*>(row + column) = old[piece];
    }
    UNROLL for (int i = 0; i < VEC; ++i) sum += values[piece][i] = old[piece][i];
  });
  if (!weight) return;

  const float mean = CENTERED ? block_reduce<THREADS>(sum, Sum{}) / WIDTH : 0.0f;
  float squares = 0.0f;
  each_piece([&](int piece, int) {
    UNROLL for (int i = 0; i < VEC; ++i) {
      values[piece][i] -= mean;
      squares += values[piece][i] * values[piece][i];
    }
  });
  const float inverse = rsqrtf(block_reduce<THREADS>(squares, Sum{}) / WIDTH + eps);
  each_piece([&](int piece, int column) {
    UNROLL for (int i = 0; i < VEC; ++i) values[piece][i] *= inverse * gains[piece][i];
    if (CENTERED && bias) {
      const auto offsets = load<VEC>(bias + column);
      UNROLL for (int i = 0; i < VEC; ++i) values[piece][i] += offsets[i];
    }
  });
  store_row(values, out, out_scales);
}
