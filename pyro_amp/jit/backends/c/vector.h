/* Functions of LANES floats, with the suffix v, in the vector extension of GCC and Clang.
   A comparison gives a mask, whose lanes are -1 or 0. */

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int mask __attribute__((vector_size(4 * LANES)));
typedef unsigned bits __attribute__((vector_size(4 * LANES)));
#define BLOCK (64 * LANES)
#define UNROLLED _Pragma("GCC unroll 16")
#define EACH_LANE UNROLLED for (int lane = 0; lane < LANES; lane++)
/* A number or a vector, as a vector. Subtracting keeps the sign of a zero. */
#define VEC(x) ((x) - (vec){0})

INLINE mask lanes_from(int first) { return (mask){LANE_NUMBERS} >= first; }
INLINE mask exchanged(mask x, int distance) {
#ifdef __clang__
  mask y;
  EACH_LANE y[lane] = x[lane ^ distance];
  return y;
#else
  return __builtin_shuffle(x, (mask){LANE_NUMBERS} ^ distance);
#endif
}
INLINE mask blend_mask(mask c, mask a, mask b) { return (c & a) | (~c & b); }
INLINE vec blend_vec(mask c, vec a, vec b) { return (vec)blend_mask(c, (mask)a, (mask)b); }
#define sel_v(c, a, b) blend_vec(c, VEC(a), VEC(b))
#define num_v num_f
#define sum_v(a, b) ((a) + (b))
#define max_v(a, b) larger(VEC(a), VEC(b))
#define min_v(a, b) smaller(VEC(a), VEC(b))
INLINE vec larger(vec a, vec b) { return blend_vec((a > b) | (a != a), a, b); }
INLINE vec smaller(vec a, vec b) { return blend_vec((a < b) | (a != a), a, b); }

/* Moving a vector, where each lane's element is the same, the next one, or `step` further on. */
INLINE vec load_same_float(const float *p, i64 step) { return VEC(*p); }
INLINE vec load_next_float(const float *p, i64 step) { return *(const unaligned *)p; }
INLINE void store_next_float(float *p, i64 step, vec x) { *(unaligned *)p = x; }
INLINE vec load_strided_float(const float *p, i64 step) {
  vec x;
  EACH_LANE x[lane] = p[lane * step];
  return x;
}
INLINE void store_strided_float(float *p, i64 step, vec x) { EACH_LANE p[lane * step] = x[lane]; }
INLINE void add_strided_double(double *p, i64 step, vec x) { EACH_LANE p[lane * step] += x[lane]; }
INLINE void add_next_double(double *p, i64 step, vec x) {
  typedef float half __attribute__((vector_size(2 * LANES)));
  typedef double wide __attribute__((vector_size(4 * LANES), aligned(8)));
  union { vec whole; half halves[2]; } parts = {x};
  ((wide *)p)[0] += __builtin_convertvector(parts.halves[0], wide);
  ((wide *)p)[1] += __builtin_convertvector(parts.halves[1], wide);
}
INLINE mask load_same_bool(const _Bool *p, i64 step) { return (mask){0} - (int)*p; }
INLINE mask load_strided_bool(const _Bool *p, i64 step) {
  mask x;
  EACH_LANE x[lane] = p[lane * step];
  return -x;
}
INLINE void store_strided_bool(_Bool *p, i64 step, mask x) { EACH_LANE p[lane * step] = x[lane]; }
/* Four booleans at a time, as the bytes of a little-endian word. */
typedef int word __attribute__((aligned(1)));
#define OWN_BYTE (((mask){0} + 1) << 8 * ((mask){LANE_NUMBERS} & 3))
INLINE mask load_next_bool(const _Bool *p, i64 step) {
  mask x;
  EACH_LANE x[lane] = ((const word *)p)[lane / 4];
  return (x & OWN_BYTE) != 0;
}
INLINE void store_next_bool(_Bool *p, i64 step, mask x) {
  x &= OWN_BYTE;
  x |= exchanged(x, 1);
  x |= exchanged(x, 2);
  UNROLLED for (int lane = 0; lane < LANES; lane += 4) *(word *)(p + lane) = x[lane];
}

/* Combining all lanes, by exchanging them with ever nearer neighbours. */
#define ACROSS(T, name, V, combine)                          \
  INLINE T across_##name(V x) {                              \
    if (LANES > 8) x = combine(x, (V)exchanged((mask)x, 8)); \
    if (LANES > 4) x = combine(x, (V)exchanged((mask)x, 4)); \
    x = combine(x, (V)exchanged((mask)x, 2));                \
    return combine(x, (V)exchanged((mask)x, 1))[0];          \
  }
#define EITHER(a, b) ((a) | (b))
ACROSS(float, sum, vec, sum_v) ACROSS(float, max, vec, larger) ACROSS(float, min, vec, smaller)
ACROSS(int, or, mask, EITHER)

INLINE vec abs_v(vec x) { return (vec)((mask)x & 0x7fffffff); }
INLINE vec with_sign(vec size, vec x) { return (vec)((mask)size | ((mask)x & ~0x7fffffff)); }
INLINE vec round_v(vec x) {
  vec size = abs_v(x);
  return with_sign(sel_v(size < 0x1p23f, size + 0x1p23f - 0x1p23f, size), x);
}
INLINE vec floor_v(vec x) { return round_v(x) - sel_v(round_v(x) > x, 1, 0); }
INLINE vec ceil_v(vec x) { return -floor_v(-x); }
INLINE vec trunc_v(vec x) { return with_sign(floor_v(abs_v(x)), x); }
INLINE vec sqrt_v(vec x) {
#if defined __AVX512F__ || (defined __AVX__ && LANES <= 8)
  __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#else
  EACH_LANE x[lane] = sqrt_f(x[lane]);
#endif
  return x;
}
INLINE int any(mask c) {
#if defined __AVX__ && LANES == 8
  return __builtin_ia32_movmskps256((vec)c);
#else
  return across_or(c);
#endif
}
