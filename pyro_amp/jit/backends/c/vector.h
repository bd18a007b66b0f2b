/* Functions of vectors, with the suffix v, in the vector extension of GCC and Clang. A vector has
   LANES elements of the type `real`. A comparison gives a mask, whose lanes are -1 or 0. */

#if IS_DOUBLE
typedef double real;
typedef i64 whole;
typedef unsigned long long natural;
#define BY_TYPE(for_float, for_double) for_double
#else
typedef float real;
typedef int whole;
typedef unsigned natural;
#define BY_TYPE(for_float, for_double) for_float
#endif
#define BYTES (LANES * BY_TYPE(4, 8))
#define FRACTION_BITS BY_TYPE(23, 52)
typedef real vec __attribute__((vector_size(BYTES)));
typedef real unaligned __attribute__((vector_size(BYTES), aligned(sizeof(real))));
typedef whole mask __attribute__((vector_size(BYTES)));
typedef natural bits __attribute__((vector_size(BYTES)));
#define BLOCK 64 /* The most vectors that a sum takes before it leaves its lanes. */
#define STRIP 32 /* Vectors that go through a kernel's stages together. */
#define PANEL 64 /* Rows whose columns are summed before the totals are stored. */
/* EACH_LANE(f) is `f(0), f(1)` and so on. A loop would be fast only if it were unrolled, which
   -Og does not do. Each `f` uses the variables of the function that it is written for. */
#define ITSELF(lane) lane
#define LANE_NUMBERS ((mask){EACH_LANE(ITSELF)})
#define LOAD_LANE(lane) p[lane * step]
#define STORE_LANE(lane) p[lane * step] = x[lane]
/* A number or a vector, as a vector. Subtracting keeps the sign of a zero. */
#define VEC(x) ((x) - (vec){0})

/* See mad_f. */
#define mad_v(a, b, c) fused(VEC(a), VEC(b), VEC(c))
#if defined __clang__
INLINE vec fused(vec a, vec b, vec c) {
#pragma clang fp contract(on)
  return a * b + c;
}
#elif defined __FMA__ && BYTES == 32
#define fused BY_TYPE(__builtin_ia32_vfmaddps256, __builtin_ia32_vfmaddpd256)
#elif defined __AVX512F__ && BYTES == 64
#define fused(a, b, c) \
  BY_TYPE(__builtin_ia32_vfmaddps512_mask, __builtin_ia32_vfmaddpd512_mask)(a, b, c, -1, 4)
#elif defined __aarch64__ && BYTES == 16
#define fused BY_TYPE(__builtin_aarch64_fmav4sf, __builtin_aarch64_fmav2df)
#else
#define fused(a, b, c) ((a) * (b) + (c))
#endif

INLINE mask lanes_from(int first) { return LANE_NUMBERS >= first; }
INLINE mask exchanged(mask x, int distance) {
#ifdef __clang__
#define NEIGHBOUR(lane) x[lane ^ distance]
  return (mask){EACH_LANE(NEIGHBOUR)};
#else
  return __builtin_shuffle(x, LANE_NUMBERS ^ distance);
#endif
}
INLINE mask blend_mask(mask c, mask a, mask b) { return (c & a) | (~c & b); }
INLINE vec blend_vec(mask c, vec a, vec b) { return (vec)blend_mask(c, (mask)a, (mask)b); }
#define sel_v(c, a, b) blend_vec(c, VEC(a), VEC(b))
#define num_v BY_TYPE(num_f, num_d)
#define sum_v(a, b) ((a) + (b))
#define max_v(a, b) larger(VEC(a), VEC(b))
#define min_v(a, b) smaller(VEC(a), VEC(b))
INLINE vec larger(vec a, vec b) { return blend_vec((a > b) | (a != a), a, b); }
INLINE vec smaller(vec a, vec b) { return blend_vec((a < b) | (a != a), a, b); }

/* Moving a vector, where each lane's element is the same, the next one, or `step` further on. */
INLINE vec load_same_real(const real *p, i64 step) { return VEC(*p); }
INLINE vec load_next_real(const real *p, i64 step) { return *(const unaligned *)p; }
INLINE void store_next_real(real *p, i64 step, vec x) { *(unaligned *)p = x; }
INLINE vec load_strided_real(const real *p, i64 step) { return (vec){EACH_LANE(LOAD_LANE)}; }
INLINE void store_strided_real(real *p, i64 step, vec x) { EACH_LANE(STORE_LANE); }
#if !IS_DOUBLE /* Long sums of floats are kept in doubles. */
#define ADD_LANE(lane) p[lane * step] += x[lane]
INLINE void add_strided_double(double *p, i64 step, vec x) { EACH_LANE(ADD_LANE); }
INLINE void add_next_double(double *p, i64 step, vec x) {
  typedef double wide __attribute__((vector_size(BYTES), aligned(8)));
  union { double __attribute__((vector_size(2 * BYTES))) all; wide halves[2]; } parts;
  parts.all = __builtin_convertvector(x, __typeof__(parts.all));
  ((wide *)p)[0] += parts.halves[0];
  ((wide *)p)[1] += parts.halves[1];
}
#endif
INLINE mask load_same_bool(const _Bool *p, i64 step) { return (mask){0} - (whole)*p; }
INLINE mask load_strided_bool(const _Bool *p, i64 step) { return -(mask){EACH_LANE(LOAD_LANE)}; }
INLINE void store_strided_bool(_Bool *p, i64 step, mask x) { EACH_LANE(STORE_LANE); }
#if LANES < 4
#define load_next_bool load_strided_bool
#define store_next_bool store_strided_bool
#else
/* Four booleans at a time, as the bytes of a little-endian word. */
typedef int word __attribute__((aligned(1)));
#define OWN_BYTE (((mask){0} + 1) << 8 * (LANE_NUMBERS & 3))
#define LOAD_WORD(lane) ((const word *)p)[lane / 4]
#define STORE_WORD(lane) lane % 4 ? 0 : (((word *)p)[lane / 4] = x[lane]) /* Once each. */
INLINE mask load_next_bool(const _Bool *p, i64 step) {
  return ((mask){EACH_LANE(LOAD_WORD)} & OWN_BYTE) != 0;
}
INLINE void store_next_bool(_Bool *p, i64 step, mask x) {
  x &= OWN_BYTE;
  x |= exchanged(x, 1);
  x |= exchanged(x, 2);
  EACH_LANE(STORE_WORD);
}
#endif

/* Combining all lanes, by exchanging them with ever nearer neighbours. */
#define ACROSS(T, name, V, combine)                          \
  INLINE T across_##name(V x) {                              \
    if (LANES > 8) x = combine(x, (V)exchanged((mask)x, 8)); \
    if (LANES > 4) x = combine(x, (V)exchanged((mask)x, 4)); \
    if (LANES > 2) x = combine(x, (V)exchanged((mask)x, 2)); \
    return combine(x, (V)exchanged((mask)x, 1))[0];          \
  }
#define EITHER(a, b) ((a) | (b))
ACROSS(real, sum, vec, sum_v) ACROSS(real, max, vec, larger) ACROSS(real, min, vec, smaller)
ACROSS(whole, or, mask, EITHER)

#define SIGN_BIT ((mask)-VEC(0))
INLINE vec abs_v(vec x) { return (vec)((mask)x & ~SIGN_BIT); }
INLINE vec with_sign(vec size, vec x) { return (vec)((mask)size | ((mask)x & SIGN_BIT)); }
#define LEAST_WITHOUT_FRACTION ((real)(1LL << FRACTION_BITS))
INLINE vec round_v(vec x) {
  vec size = abs_v(x), rounded = size + LEAST_WITHOUT_FRACTION - LEAST_WITHOUT_FRACTION;
  return with_sign(sel_v(size < LEAST_WITHOUT_FRACTION, rounded, size), x);
}
INLINE vec floor_v(vec x) {
#if defined __AVX__ && BYTES == 32
  return BY_TYPE(__builtin_ia32_roundps256, __builtin_ia32_roundpd256)(x, 9);
#else
  return round_v(x) - sel_v(round_v(x) > x, 1, 0);
#endif
}
INLINE vec ceil_v(vec x) { return -floor_v(-x); }
INLINE vec trunc_v(vec x) { return with_sign(floor_v(abs_v(x)), x); }
INLINE vec sqrt_v(vec x) {
#if defined __AVX512F__ || (defined __AVX__ && BYTES <= 32)
  __asm__(BY_TYPE("vsqrtps %1, %0", "vsqrtpd %1, %0") : "=v"(x) : "v"(x));
#else
#define ROOT(lane) BY_TYPE(sqrt_f, sqrt_d)(x[lane])
  x = (vec){EACH_LANE(ROOT)};
#endif
  return x;
}
INLINE int any(mask c) {
#if defined __AVX__ && BYTES == 32
  return __builtin_ia32_movmskps256((float __attribute__((vector_size(32))))c);
#elif defined __AVX512DQ__ && BYTES == 64
  return __builtin_ia32_cvtd2mask512((int __attribute__((vector_size(64))))c);
#else
  return across_or(c) != 0;
#endif
}
