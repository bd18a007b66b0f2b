/* Functions of one element. The suffix is f for float, d for double and i for any integer.
   No header is included, so nothing but the compiler and libm need be installed. */

typedef long long i64;
#define INLINE static inline __attribute__((always_inline, unused))
/* Only kernels with much work are worth more than -O1. Interleaving their long chains of
   instructions, which GCC does not do for x86 unless asked, makes them a fifth faster. */
#ifdef __clang__
#define HEAVY
#else
#define HEAVY __attribute__((optimize("O2", "tree-vectorize", "schedule-insns", "sched-pressure", \
                                      "wrapv", "no-strict-aliasing", "no-math-errno")))
#endif
#define INFINITE __builtin_inff()
/* The table gives an address as the number of a base, and below it, bytes from there. */
#define ADDRESS(entry) address(entry, bases)
INLINE void *address(i64 entry, char *const *bases) {
  return bases[entry >> 40] + (entry & ((1LL << 40) - 1));
}

/* As in torch, NaN wins a maximum and a minimum. */
#define BASICS(T, s)                                          \
  INLINE T num_##s(double x) { return x; }                    \
  INLINE T sel_##s(int c, T a, T b) { return c ? a : b; }     \
  INLINE T sum_##s(T a, T b) { return a + b; }                \
  INLINE T max_##s(T a, T b) { return a > b || a != a ? a : b; } \
  INLINE T min_##s(T a, T b) { return a < b || a != a ? a : b; }
BASICS(float, f) BASICS(double, d) BASICS(i64, i)
INLINE int outside_i(i64 index, i64 length) { return (unsigned long long)index >= length; }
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

/* Python's remainder, which has the sign of the divisor. */
INLINE double mod_d(double a, double b) {
  double rest = __builtin_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE float mod_f(float a, float b) { return mod_d(a, b); }

static __attribute__((noinline, unused)) double digamma_d(double x) {
  const double pi = 3.14159265358979323846;
  double total = 0;
  if (x == 0) return -1 / x;
  if (x < 0) { /* Reflection. The distance to an integer is exact, where pi * x would not be. */
    if (x == floor_d(x)) return __builtin_nan("");
    total = -pi / tan_d(pi * (x - round_d(x)));
    x = 1 - x;
  }
  for (; x < 12; x += 1) total -= 1 / x;
  double z = 1 / (x * x);
  double series = 1. / 240 - z * (1. / 132 - z * (691. / 32760));
  series = z * (1. / 12 - z * (1. / 120 - z * (1. / 252 - z * series)));
  return total + (log_d(x) - 0.5 / x - series);
}
INLINE float digamma_f(float x) { return digamma_d(x); }
