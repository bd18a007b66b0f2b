/* Functions of one element. The suffix is f for float, d for double and i for any integer.
   No header is included, so nothing but the compiler and libm need be installed. */

/* Our flags come last and undo any in CC that loosen arithmetic. A script can still add more. */
#if defined __FAST_MATH__ || __FINITE_MATH_ONLY__ || (defined __GCC_IEC_559 && !__GCC_IEC_559)
#error "a flag such as -ffast-math would change results; remove it from the compiler's script"
#endif

typedef long long i64;
#define INLINE static inline __attribute__((always_inline, unused))
/* How hard GCC works on a kernel. -Og compiles in half the time of the usual -O1, and adds a few
   per cent to a short loop. Heavy kernels run a fifth faster if their long chains of instructions
   are interleaved, which GCC does not do for x86 unless asked. */
#ifdef __clang__
#define OPTIMIZED(...)
#else
#define OPTIMIZED(...) __attribute__(( \
  optimize(__VA_ARGS__, "wrapv", "no-strict-aliasing", "no-math-errno", "fp-contract=off")))
#endif
#define SCHEDULED "schedule-insns", "sched-pressure"
#define LIGHT OPTIMIZED("Og")
#define USUAL
#define HEAVY OPTIMIZED("O2", "tree-vectorize", SCHEDULED)
#define INTERLEAVED OPTIMIZED("O1", "schedule-insns2", SCHEDULED) /* Stages need no -O2. */
#define UNROLLED _Pragma("GCC unroll 16")
#define AHEAD 24 /* How many rows early a gather asks for memory. */
#define INFINITE __builtin_inff()
/* The table gives an address as the number of a base, and below it, bytes from there. */
#define ADDRESS(entry) address(entry, bases)
INLINE void *address(i64 entry, char *const *bases) {
  return bases[entry >> 40] + (entry & ((1LL << 40) - 1));
}

/* As in torch, NaN wins a maximum and a minimum. */
#define BASICS(T, s)                                             \
  INLINE T num_##s(double x) { return x; }                       \
  INLINE T sel_##s(int c, T a, T b) { return c ? a : b; }        \
  INLINE T sum_##s(T a, T b) { return a + b; }                   \
  INLINE T max_##s(T a, T b) { return a > b || a != a ? a : b; } \
  INLINE T min_##s(T a, T b) { return a < b || a != a ? a : b; }
BASICS(float, f) BASICS(double, d) BASICS(i64, i)
INLINE int outside_i(i64 index, i64 length) { return (unsigned long long)index >= length; }
INLINE i64 mad_i(i64 a, i64 b, i64 c) { return a * b + c; }
INLINE i64 abs_i(i64 x) { return x < 0 ? -x : x; }

#define LIBM(name, libm)                                            \
  INLINE float name##_f(float x) { return __builtin_##libm##f(x); } \
  INLINE double name##_d(double x) { return __builtin_##libm(x); }
LIBM(abs, fabs) LIBM(sqrt, sqrt) LIBM(floor, floor) LIBM(ceil, ceil) LIBM(trunc, trunc)
LIBM(round, nearbyint) LIBM(exp, exp) LIBM(expm1, expm1) LIBM(log, log) LIBM(log1p, log1p)
LIBM(sin, sin) LIBM(cos, cos) LIBM(tan, tan) LIBM(asin, asin) LIBM(acos, acos) LIBM(atan, atan)
LIBM(sinh, sinh) LIBM(cosh, cosh) LIBM(tanh, tanh) LIBM(erf, erf) LIBM(erfc, erfc)
LIBM(lgamma, lgamma)
#define pow_f __builtin_powf
#define pow_d __builtin_pow

/* a * b + c, rounded once if the CPU can. The compiler fuses nothing by itself, since a * a - b * b
   would then not be 0 for equal a and b. */
#if defined __FMA__ || defined __aarch64__
#define mad_f __builtin_fmaf
#define mad_d __builtin_fma
#else
#define mad_f(a, b, c) ((a) * (b) + (c))
#define mad_d mad_f
#endif

/* Coefficients start with the constant. Each set is our fit for the least relative error. */
#define HORNER(mad, T, x, ...) \
  TWELFTH(__VA_ARGS__, H11, H10, H9, H8, H7, H6, H5, H4, H3, , )(mad, T, x, __VA_ARGS__)
#define TWELFTH(a, b, c, d, e, f, g, h, i, j, k, chosen, ...) chosen
#define H3(mad, T, x, c, c1, c2) mad(mad((T)(c2), x, (T)(c1)), x, (T)(c))
#define H4(mad, T, x, c, ...) mad(H3(mad, T, x, __VA_ARGS__), x, (T)(c))
#define H5(mad, T, x, c, ...) mad(H4(mad, T, x, __VA_ARGS__), x, (T)(c))
#define H6(mad, T, x, c, ...) mad(H5(mad, T, x, __VA_ARGS__), x, (T)(c))
#define H7(mad, T, x, c, ...) mad(H6(mad, T, x, __VA_ARGS__), x, (T)(c))
#define H8(mad, T, x, c, ...) mad(H7(mad, T, x, __VA_ARGS__), x, (T)(c))
#define H9(mad, T, x, c, ...) mad(H8(mad, T, x, __VA_ARGS__), x, (T)(c))
#define H10(mad, T, x, c, ...) mad(H9(mad, T, x, __VA_ARGS__), x, (T)(c))
#define H11(mad, T, x, c, ...) mad(H10(mad, T, x, __VA_ARGS__), x, (T)(c))

/* Python's remainder, which has the sign of the divisor. */
INLINE double mod_d(double a, double b) {
  double rest = __builtin_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE float mod_f(float a, float b) { return mod_d(a, b); }

/* In float64. Below 6, digamma(x) = (x - root) ABOVE(x) / (x BELOW(x)).
   From there on, it is log(x) - 1 / 2x - z SERIES(z), where z = 1 / x^2. */
#define DIGAMMA_ROOT 1.4616321449683622
#define DIGAMMA_ROOT_REST 9.549995429965697e-17
#define DIGAMMA_ABOVE 0.6841666717870696, 2.4288115500375906, 2.742119065841451,       \
  1.3881645113603038, 0.34980900288322925, 0.04416670512945532, 0.0026000937970170235, \
  5.9198330912000226e-05, 3.1996088490647363e-07
#define DIGAMMA_BELOW 1, 2.2886466989167786, 1.9030491627349857, 0.7510130375300219,        \
  0.15126115107485916, 0.015357455125108594, 0.0007194275519022165, 1.2585252388114916e-05, \
  4.6885306924998165e-08
#define DIGAMMA_SERIES 0.08333333333326536, -0.00833333325197609, 0.003968229695440914, \
  -0.004163615895933524, 0.007387018771030803, -0.015226356929013722

static __attribute__((noinline, unused)) double digamma_d(double x) {
  const double pi = 3.14159265358979323846;
  if (x < 0) { /* Reflection. The distance to an integer is exact, where pi * x would not be. */
    if (x == floor_d(x)) return __builtin_nan("");
    return digamma_d(1 - x) - pi / tan_d(pi * (x - round_d(x)));
  }
  if (x < 6) {
    const double above = HORNER(mad_d, double, x, DIGAMMA_ABOVE);
    const double below = HORNER(mad_d, double, x, DIGAMMA_BELOW);
    return (x - DIGAMMA_ROOT - DIGAMMA_ROOT_REST) * above / (x * below);
  }
  const double z = 1 / (x * x);
  return log_d(x) - (0.5 / x + z * HORNER(mad_d, double, z, DIGAMMA_SERIES));
}
INLINE float digamma_f(float x) { return digamma_d(x); }
