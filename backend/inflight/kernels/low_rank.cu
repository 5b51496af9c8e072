// y += x A^T B^T, where each tile of 16 tokens has its own A, B and rank. `shrink` applies A, and `expand` applies B.
// Macros: COMPUTE (the adapters' type), IN (x's), OUT (y's), DEPTH (x's columns), and WIDTH_0 to WIDTH_2: the columns
// of y's parts, each of which has an A and a B of its own.
//
// Every weight is used once, so operands go from global memory straight into fragments. A product may take its terms
// and its columns in any order; the orders here give each lane 16 adjacent bytes of every matrix.
// Until they await the kernel ahead, both kernels read only tiles and adapters.
#include "mma.cuh"

using T = COMPUTE;
constexpr int TILE = 16, RANKS = 16;  // a block takes this many tokens and ranks at a time
constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int PARTS = 1 + (WIDTH_1 > 0) + (WIDTH_2 > 0), WIDTH = WIDTH_0 + WIDTH_1 + WIDTH_2;
constexpr bool ALIGNED = (DEPTH | WIDTH_0 | WIDTH_1 | WIDTH_2) % 8 == 0;
constexpr int SPLITS = 8;  // with few tokens, this many blocks share the columns of x
constexpr int STEP = 32;   // columns that a warp takes at a time
constexpr int IN_FLIGHT = DEPTH > 2 * SPLITS * WARPS * STEP ? 4 : 2;
static_assert(THREADS == TILE * RANKS);

// FactorField in ops/types.py. A is [rank, DEPTH] and B^T is [rank, the part's width], at these offsets into the pool.
struct Factors { i64 a, b, rank; };

// N elements, kept as whole words. As a Vec, the compiler would take them apart and so wait for each load at once.
template <class E, int N> struct alignas(Vec<E, N>) Words {
  static constexpr int PER_WORD = 4 / sizeof(E);
  u32 at[N / PER_WORD];

  INLINE float operator[](int i) const {
    if constexpr (same<E, float>) return __uint_as_float(at[i]);
    else return to_float(E{decltype(E::bits)(at[i / PER_WORD] >> i % PER_WORD * 8 * sizeof(E))});
  }
};
using Terms = Words<T, 4>;

// Elements `column` to `column + 7` of a row of `width`; zeros past its end, or if the row is not `wanted`.
template <class E> INLINE Words<E, 8> load_row(const E* row, int column, int width, bool wanted) {
  Words<E, 8> words = {};
  if constexpr (ALIGNED) {
    if (wanted && column < width) words = *reinterpret_cast<const Words<E, 8>*>(row + column);
  } else {
    Vec<E, 8> values = {};
    UNROLL for (int i = 0; i < 8; ++i)
      if (wanted && column + i < width) values.at[i] = row[column + i];
    memcpy(&words, &values, sizeof(words));
  }
  return words;
}

template <class E> INLINE void store_row(E* row, int column, int width, const float (&values)[8]) {
  if constexpr (ALIGNED && sizeof(E) == 2) {
    const auto pair = [&](int i) { return pack2<E>(values[2 * i], values[2 * i + 1]); };
    if (column < width)
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(row + column), "r"(pair(0)), "r"(pair(1)),
                   "r"(pair(2)), "r"(pair(3))
                   : "memory");
  } else {
    UNROLL for (int i = 0; i < 8; ++i)
      if (column + i < width) row[column + i] = from_float<E>(values[i]);
  }
}

template <class E> INLINE Terms half_of(const Words<E, 8>& values, int half) {
  Terms terms;
  constexpr int WORDS = sizeof(T);
  UNROLL for (int i = 0; i < WORDS; ++i) {
    if constexpr (same<E, T>) terms.at[i] = values.at[half * WORDS + i];
    else if constexpr (same<T, float>) terms.at[i] = __float_as_uint(values[4 * half + i]);
    else terms.at[i] = pack2<T>(values[4 * half + 2 * i], values[4 * half + 2 * i + 1]);
  }
  return terms;
}

INLINE Terms column_of(const Words<T, 8> (&rows)[4], int column) {
  Terms terms;
  UNROLL for (int i = 0; i < int(sizeof(T)); ++i) {
    if constexpr (same<T, float>) terms.at[i] = rows[i].at[column];
    else terms.at[i] = __byte_perm(rows[2 * i].at[column / 2], rows[2 * i + 1].at[column / 2], column % 2 ? 0x7632 : 0x5410);
  }
  return terms;
}

// c[16 x 8] += a b^T over 16 terms. Lane 4 g + q holds the q-th four terms of a's rows g and g + 8, and of b's row g.
INLINE void product(float (&c)[4], const Terms& top, const Terms& bottom, const Terms& b) {
  if constexpr (same<T, float>) {
    UNROLL for (int term = 0; term < 16; ++term)
      UNROLL for (int i = 0; i < 4; ++i)
        c[i] += __shfl_sync(ALL_LANES, (i < 2 ? top : bottom)[term % 4], lane_id() / 4 * 4 + term / 4) *
                __shfl_sync(ALL_LANES, b[term % 4], (lane_id() % 4 * 2 + i % 2) * 4 + term / 4);
  } else {
    mma(c, {top.at[0], bottom.at[0], top.at[1], bottom.at[1]}, b.at[0], b.at[1]);
  }
}

INLINE int of_part(int part, int first, int second, int third) { return part == 0 ? first : part == 1 ? second : third; }

// The compiler would put each of a tile's loads behind the test of the one before, at a trip to memory each.
template <class E> INLINE E load_now(const E* from) {
  E value;
  if constexpr (sizeof(E) == 4) asm volatile("ld.relaxed.cta.global.b32 %0, [%1];" : "=r"(value) : "l"(from));
  else asm volatile("ld.relaxed.cta.global.b64 %0, [%1];" : "=l"(value) : "l"(from));
  return value;
}

// What a thread knows of a tile. It multiplies two of its tokens, and sums up for a third.
struct Tile {
  int first, multiplied[2], summed;
  Factors factors;

  INLINE Tile(const int* tokens, const Factors* entry)
      : first(load_now(tokens)), multiplied{load_now(tokens + lane_id() / 4), load_now(tokens + lane_id() / 4 + 8)},
        summed(load_now(tokens + threadIdx.x / RANKS)),
        factors{load_now(&entry->a), load_now(&entry->b), load_now(&entry->rank)} {}
};

// x A^T, as sums over `splits` stretches of x's columns, which is 1 or SPLITS: [tokens, PARTS, max_rank, splits].
INLINE i64 sum_index(int token, int part, int max_rank, int rank, int splits) {
  return (i64(token * PARTS + part) * max_rank + rank) * splits;
}

// The grid is (PARTS * splits, any number of tiles).
extern "C" __global__ void __launch_bounds__(THREADS, IN_FLIGHT == 2 ? 3 : 2)
shrink(const int* tiles, int num_tiles, const Factors* factors, int stride, const T* pool, float* sums, int splits,
       int max_rank, const IN* x, const float* row_scales, float scale) {
  __shared__ float partial[WARPS][TILE][RANKS];
  const int part = blockIdx.x % PARTS, split = blockIdx.x / PARTS, g = lane_id() / 4, q = lane_id() % 4;
  const int warp = warp_id(), stretch = ceil_div(DEPTH, STEP * splits) * STEP, end = min(DEPTH, (split + 1) * stretch);
  let_next_kernel_start();

  for (int index = blockIdx.y; index < num_tiles; index += gridDim.y) {
    const Tile tile(tiles + index * TILE, factors + i64(index) * stride + part);
    if (tile.first < 0) break;
    const int rank = tile.factors.rank;
    for (int first_rank = 0; first_rank < rank; first_rank += RANKS) {
      float c[2][4] = {};
      for (int start = split * stretch; start < end; start += IN_FLIGHT * WARPS * STEP) {
        const auto column = [&](int i) { return start + (i * WARPS + warp) * STEP + 8 * q; };
        Words<T, 8> a[IN_FLIGHT][2];
        Words<IN, 8> values[IN_FLIGHT][2];
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
          UNROLL for (int h = 0; h < 2; ++h) {
            const int row = first_rank + 8 * h + g;
            a[i][h] = load_row(pool + tile.factors.a + i64(row) * DEPTH, column(i), end, row < rank);
          }
        await_kernel_ahead();
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
          UNROLL for (int h = 0; h < 2; ++h)
            values[i][h] = load_row(x + i64(tile.multiplied[h]) * DEPTH, column(i), end, tile.multiplied[h] >= 0);
        UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
          UNROLL for (int half = 0; half < 2; ++half)
            UNROLL for (int h = 0; h < 2; ++h)
              product(c[h], half_of(values[i][0], half), half_of(values[i][1], half), half_of(a[i][h], half));
      }
      UNROLL for (int h = 0; h < 2; ++h)
        UNROLL for (int i = 0; i < 4; ++i) partial[warp][g + i / 2 * 8][8 * h + 2 * q + i % 2] = c[h][i];
      __syncthreads();
      await_kernel_ahead();  // a split past the last column has not waited yet
      const int own_rank = first_rank + threadIdx.x % RANKS;
      if (tile.summed >= 0 && own_rank < rank) {
        float sum = 0.0f;
        UNROLL for (int w = 0; w < WARPS; ++w) sum += partial[w][threadIdx.x / RANKS][threadIdx.x % RANKS];
        sums[sum_index(tile.summed, part, max_rank, own_rank, splits) + split] =
            sum * (row_scales ? row_scales[tile.summed] : scale);
      }
      __syncthreads();
    }
  }
  await_kernel_ahead();
}

// The grid is (blocks of COLUMNS in each part, any number of tiles). If y has scales, what is added is divided by them.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
expand(const int* tiles, int num_tiles, const Factors* factors, int stride, const T* pool, const float* sums, int splits,
       int max_rank, OUT* y, const float* row_scales, const float* col_scale) {
  constexpr int COLUMNS = 64 * WARPS;
  constexpr int BLOCKS_0 = ceil_div(WIDTH_0, COLUMNS), BLOCKS_1 = BLOCKS_0 + ceil_div(WIDTH_1, COLUMNS);
  __shared__ Terms shrunk[TILE][RANKS / 4];
  const int block = blockIdx.x, part = (PARTS > 1 && block >= BLOCKS_0) + (PARTS > 2 && block >= BLOCKS_1);
  const int width = of_part(part, WIDTH_0, WIDTH_1, WIDTH_2), offset = of_part(part, 0, WIDTH_0, WIDTH_0 + WIDTH_1);
  const int start = (block - of_part(part, 0, BLOCKS_0, BLOCKS_1)) * COLUMNS + warp_id() * 64;
  const int g = lane_id() / 4, q = lane_id() % 4;
  let_next_kernel_start();

  for (int index = blockIdx.y; index < num_tiles; index += gridDim.y) {
    const Tile tile(tiles + index * TILE, factors + i64(index) * stride + part);
    if (tile.first < 0) break;
    const int rank = tile.factors.rank;
    if (!rank) continue;
    const auto row_of = [&](int h) { return y + i64(tile.multiplied[h]) * WIDTH + offset; };
    const auto column_at = [&](int k) { return start + 32 * k + 8 * q; };
    // Calls work(h, k, j, y's scale there) for this thread's elements.
    const auto each_element = [&](auto work) {
      UNROLL for (int h = 0; h < 2; ++h)
        UNROLL for (int k = 0; k < 2; ++k) {
          const bool scaled = same<IN, e4m3> && col_scale && tile.multiplied[h] >= 0;
          const float row_scale = scaled && row_scales ? row_scales[tile.multiplied[h]] : 1.0f;
          const auto scales = load_row(col_scale + offset, column_at(k), width, scaled);
          UNROLL for (int j = 0; j < 8; ++j) work(h, k, j, scaled ? row_scale * fmaxf(scales[j], MIN_SCALE) : 1.0f);
        }
    };

    float c[8][4];  // c[j][2 h + k] is of token `multiplied[h]` and column column_at(k) + j
    const auto add_ranks = [&](int first_rank, bool is_first) {
      Words<T, 8> b[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const int row = first_rank + 4 * q + i;
        b[i] = load_row(pool + tile.factors.b + i64(row) * width, start + g % 2 * 32 + g / 2 * 8, width, row < rank);
      }
      await_kernel_ahead();
      Words<OUT, 8> old[2][2];  // y and the sums are on their way together
      if (is_first)
        UNROLL for (int h = 0; h < 2; ++h)
          UNROLL for (int k = 0; k < 2; ++k) old[h][k] = load_row(row_of(h), column_at(k), width, tile.multiplied[h] >= 0);
      const int own_rank = first_rank + threadIdx.x % RANKS;
      float sum = 0.0f;
      if (tile.summed >= 0 && own_rank < rank) {
        const float* first = sums + sum_index(tile.summed, part, max_rank, own_rank, splits);
        if (splits == 1) {
          sum = *first;
        } else {
          const auto terms = load<SPLITS>(first);
          UNROLL for (int split = 0; split < SPLITS; ++split) sum += terms[split];
        }
      }
      reinterpret_cast<T*>(shrunk)[threadIdx.x] = from_float<T>(sum);
      __syncthreads();
      const Terms top = shrunk[g][q], bottom = shrunk[g + 8][q];
      __syncthreads();
      if (is_first) each_element([&](int h, int k, int j, float scale) { c[j][2 * h + k] = old[h][k][j] * scale; });
      UNROLL for (int j = 0; j < 8; ++j) product(c[j], top, bottom, column_of(b, j));
    };
    add_ranks(0, true);
    for (int first_rank = RANKS; first_rank < rank; first_rank += RANKS) add_ranks(first_rank, false);

    if constexpr (same<IN, e4m3>)
      each_element([&](int h, int k, int j, float scale) { c[j][2 * h + k] = __fdividef(c[j][2 * h + k], scale); });
    UNROLL for (int h = 0; h < 2; ++h)
      UNROLL for (int k = 0; k < 2; ++k) {
        float values[8];
        UNROLL for (int j = 0; j < 8; ++j) values[j] = c[j][2 * h + k];
        if (tile.multiplied[h] >= 0) store_row(row_of(h), column_at(k), width, values);
      }
  }
  await_kernel_ahead();
}
