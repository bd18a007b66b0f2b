/* Routines for small and thin matrices. A row of the table gives each one four lengths, and then
   for each matrix, its address and its four strides. */

/* The product, a tile of `height` rows and `width` vectors at a time.

   Where the rows of `b` are contiguous, a vector holds neighbouring results. Where instead both
   factors are contiguous along the sum (`is_dot`), it holds parts of one result. A tile that
   would cross the edge repeats rows or columns instead. */
#define TILE UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int w = 0; w < width; w++)
struct matrix { i64 address, batch, row, column, term; };

INLINE int product(const i64 *row, char *const *bases, int is_dot, int height, int width) {
  const i64 batches = row[0], rows = row[1], columns = row[2], terms = row[3];
  const struct matrix *given = (const struct matrix *)(row + 4);
  const struct matrix a = given[0], b = given[1], c = given[2];
  const int across = is_dot ? 1 : LANES, along = is_dot ? LANES : 1;
  for (i64 batch = 0; batch < batches; batch++) {
    const real *left = (real *)ADDRESS(a.address) + batch * a.batch;
    const real *right = (real *)ADDRESS(b.address) + batch * b.batch;
    real *result = (real *)ADDRESS(c.address) + batch * c.batch;
    for (i64 top = 0; top < rows; top += height)
      for (i64 first = 0; first < columns; first += width * across) {
        i64 i[4], j[6], k = 0;
        vec sum[4][6], earlier[4][6];
        TILE {
          i[r] = min_i(top + r, rows - 1);
          j[w] = min_i(first + w * across, columns - across);
          sum[r][w] = VEC(0);
        }
#define LOAD(p) load_next_real(p, 1)
#define LEFT (is_dot ? LOAD(left + i[r] * a.row + k) : VEC(left[i[r] * a.row + k * a.term]))
#define RIGHT LOAD(is_dot ? right + j[w] * b.column + k : right + k * b.term + j[w])
        for (int is_first = 1;; is_first = 0) { /* In blocks, for precision. */
          for (i64 end = min_i(k + 128 * along, terms - along + 1); k < end; k += along)
            TILE sum[r][w] = fused(LEFT, RIGHT, sum[r][w]);
          if (__builtin_expect(!is_first, 0)) TILE sum[r][w] += ((volatile vec(*)[6])earlier)[r][w];
          if (k + along > terms) break;
          TILE ((volatile vec(*)[6])earlier)[r][w] = sum[r][w], sum[r][w] = VEC(0);
        }
        if (is_dot && k < terms) {
          mask fresh = lanes_from(k + LANES - terms);
          k = terms - LANES;
          TILE sum[r][w] = fused(sel_v(fresh, LEFT, 0), sel_v(fresh, RIGHT, 0), sum[r][w]);
        }
        TILE {
          real *place = result + i[r] * c.row + j[w] * (is_dot ? c.column : 1);
          if (is_dot) *place = across_sum(sum[r][w]); else *(unaligned *)place = sum[r][w];
        }
      }
  }
  return 0;
}

/* `across_sum` of four vectors, in half the shuffles. Each fills a quarter of the result. */
INLINE vec two_halves(vec a, vec b, int distance) {
  const mask is_upper = (LANE_NUMBERS & distance) != 0;
  return blend_vec(is_upper, b, a) + (vec)exchanged((mask)blend_vec(is_upper, a, b), distance);
}
INLINE vec four_sums(const vec *x) {
  vec even = two_halves(x[0], x[2], LANES / 2), odd = two_halves(x[1], x[3], LANES / 2);
  vec y = two_halves(even, odd, LANES / 4);
  if (LANES > 8) y += (vec)exchanged((mask)y, 2);
  if (LANES > 4) y += (vec)exchanged((mask)y, 1);
  return y;
}

/* A regression's `x @ weight`: four rows or more, times a column that fits in `full` vectors and
   a last one. In rows so short, `product` would spend most of its time on addresses. */
INLINE int narrow_product(const i64 *row, char *const *bases, int full) {
  const i64 batches = row[0], rows = row[1], last = row[3] - LANES;
  const struct matrix *given = (const struct matrix *)(row + 4);
  const struct matrix a = given[0], b = given[1], c = given[2];
  const mask fresh = lanes_from(full * LANES - last);
  for (i64 batch = 0; batch < batches; batch++) {
    const real *left = (real *)ADDRESS(a.address) + batch * a.batch;
    const real *right = (real *)ADDRESS(b.address) + batch * b.batch;
    real *result = (real *)ADDRESS(c.address) + batch * c.batch;
    const vec end = sel_v(fresh, LOAD(right + last), 0);
    for (i64 done = 0; done < rows; done += 4) {
      const i64 top = min_i(done, rows - 4);
      vec sum[4];
      UNROLLED for (int r = 0; r < 4; r++) {
        const real *own = left + (top + r) * a.row;
        sum[r] = sel_v(fresh, LOAD(own + last), 0) * end;
        UNROLLED for (int k = 0; k < full * LANES; k += LANES)
          sum[r] = fused(LOAD(own + k), LOAD(right + k), sum[r]);
      }
      const vec sums = four_sums(sum);
      UNROLLED for (int r = 0; r < 4; r++) result[(top + r) * c.row] = sums[r * LANES / 4];
    }
  }
  return 0;
}

/* These two take two batch dimensions, and use only the lower triangle of the square matrix. */
#define AT(T, m, i, j)                                                     \
  ((T *)ADDRESS(row[4 + 5 * m]))[p * row[5 + 5 * m] + q * row[6 + 5 * m] + \
                                 (i) * row[7 + 5 * m] + (j) * row[8 + 5 * m]]
#define EACH_ELEMENT                                                \
  for (i64 p = 0; p < row[0]; p++) for (i64 q = 0; q < row[1]; q++) \
    for (i64 i = 0; i < row[2]; i++) for (i64 j = 0; j < row[3]; j++)
#define TRIANGULAR(T, mad)                                                                  \
  INLINE int solve_##T(const i64 *restrict row, char *const *restrict bases, int is_unit) { \
    EACH_ELEMENT {                                                                          \
      T rest = AT(T, 0, i, j);                                                              \
      for (i64 k = 0; k < i; k++) rest = mad(-AT(T, 1, i, k), AT(T, 2, k, j), rest);        \
      AT(T, 2, i, j) = is_unit ? rest : rest / AT(T, 1, i, i);                              \
    }                                                                                       \
    return 0;                                                                               \
  }                                                                                         \
  INLINE int cholesky_##T(const i64 *restrict row, char *const *restrict bases) {           \
    EACH_ELEMENT {                                                                          \
      double rest = AT(T, 0, i, j);                                                         \
      for (i64 k = 0; k < j && j <= i; k++)                                                 \
        rest = mad_d(-AT(T, 1, i, k), AT(T, 1, j, k), rest);                                \
      AT(T, 1, i, j) = j > i ? 0 : j == i ? sqrt_d(rest) : rest / AT(T, 1, j, j);           \
    }                                                                                       \
    return 0;                                                                               \
  }
TRIANGULAR(float, mad_f) TRIANGULAR(double, mad_d)
