// The MLP's activation FUNCTION, times the row's right half if GATED, and FP8 quantization, in one pass.
#include "functions.cuh"
#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
activate(const IN* data, const float* row_scales, const float* col_scale, const T* bias, Out* out, float* out_scales) {
  take_turn();
  const Scaled<IN, T> x(data, row_scales, col_scale, bias, blockIdx.x, GATED ? 2 * WIDTH : WIDTH);
  Vec<IN, VEC> left[PIECES], right[PIECES];
  each_piece([&](int piece, int column) {
    left[piece] = load_once(x.row + column);
    if (GATED) right[piece] = load_once(x.row + WIDTH + column);
  });

  Values values;
  each_piece([&](int piece, int column) {
    x.apply(left[piece], column, values[piece]);
    UNROLL for (int i = 0; i < VEC; ++i) values[piece][i] = FUNCTION(values[piece][i]);
    if (GATED) {
      float factors[VEC];
      x.apply(right[piece], WIDTH + column, factors);
      UNROLL for (int i = 0; i < VEC; ++i) values[piece][i] *= factors[i];
    }
  });
  store_row(values, out, out_scales);
}
