/* exp, log and their kin for vectors. Kernels call the forms at the end. */

#define POLYNOMIAL(x, ...) HORNER(mad_v, real, x, __VA_ARGS__)
#if IS_DOUBLE
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 1.9082149292705877e-10
#define EXP_TAIL 0.5, 0.16666666666666677, 0.04166666666666669, 0.008333333333321973,           \
  0.0013888888888873168, 0.00019841269885383764, 2.4801587347969603e-05, 2.755724486023498e-06, \
  2.7557253514884265e-07, 2.5108837835924396e-08, 2.09211317236854e-09
#define LOG_TAIL 0.6666666666666685, 0.39999999999703967, 0.2857142868368181, 0.22222204160918135, \
  0.18183291882693564, 0.15320645055964752, 0.1473312061010299
#define LGAMMA_ABOVE 0.5772156649015329, 1.7646871821697245, 2.1132204056616506,      \
  1.2624130962305498, 0.39787279965769595, 0.06471226277591188, 0.004964695421610321, \
  0.00014756548683843691, 1.0438411716495921e-06
#define LGAMMA_BELOW 1, 3.4821275182044418, 4.871286158679247, 3.5186281744118797,    \
  1.4073982608888123, 0.3118507928260591, 0.036422908160342715, 0.002007527109537923, \
  4.1696294729607495e-05, 1.8468085361095426e-07
#define LGAMMA_SERIES 0.08333333333333234, -0.002777777775181657, 0.0007936496877030061, \
  -0.0005950645170248879, 0.0008292511261001828, -0.0014868010716199344
#else
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f
#define EXP_TAIL 0.5, 0.166665435, 0.0416672004, 0.00836653816, 0.0013882518
#define LOG_TAIL 0.666667487, 0.399802988, 0.298083368
#define LGAMMA_ABOVE 0.577215644, 0.514785716, 0.0768080375
#define LGAMMA_BELOW 1, 1.31672726, 0.423280203, 0.0245449284
#define LGAMMA_SERIES 0.0833328449, 1.37939236e-05, -0.00288253354, 0.000311850231, \
  0.000459270323, -0.000173780973
#endif
#define LN2 ((real)0.6931471805599453)
#define RARE static __attribute__((noinline, unused))
#define BIAS BY_TYPE(127, 1023)
#define SERIES_FROM BY_TYPE(1, 6)
/* Added to a small number, it rounds that to an integer, which is then in the lowest bits. */
#define ROUNDER VEC(LEAST_WITHOUT_FRACTION * 3 / 2)

/* exp(x) = 2^power (1 + result), for x within the range that matters. */
INLINE vec exp_parts(vec x, bits *power) {
  vec shifted = mad_v(x, (real)1.4426950408889634, ROUNDER), n = shifted - ROUNDER;
  vec r = mad_v(n, -LN2_LOW, mad_v(n, -LN2_HIGH, x));
  *power = (bits)shifted - (bits)ROUNDER;
  return mad_v(POLYNOMIAL(r, EXP_TAIL), r * r, r);
}
INLINE vec clipped(vec x, real low, real high) {
  return sel_v(x < low, low, sel_v(x > high, high, x));
}
INLINE vec two_to(bits power) { return (vec)((power + BIAS) << FRACTION_BITS); }
INLINE vec plain_exp(vec x) {
  bits power;
  vec rest = exp_parts(x, &power);
  return (rest + 1) * two_to(power);
}
RARE vec careful_exp(vec x) {
  bits power;
  vec rest = exp_parts(clipped(x, BY_TYPE(-105, -746), BY_TYPE(89, 710)), &power);
  /* In two factors, so that the result can be denormal or infinite. */
  return (rest + 1) * two_to(power >> 1) * two_to(power - (power >> 1));
}
INLINE vec any_expm1(vec x) {
  bits power;
  vec rest = exp_parts(clipped(x, -40, BY_TYPE(89, 710)), &power), half = two_to(power - 1);
  return sel_v(power == 0, rest, mad_v(rest, half, half - 0.5f) * 2);
}
INLINE vec any_tanh(vec x) {
  vec grown = any_expm1(clipped(2 * abs_v(x), 0, 40));
  return with_sign(grown / (grown + 2), x);
}

/* log(x / 2^scaled), for x that is plain: positive, finite and not denormal. */
#define LEAST_PLAIN ((natural)1 << FRACTION_BITS)
INLINE mask is_plain(vec x) { return (mask)((bits)x + LEAST_PLAIN) >= (whole)(2 * LEAST_PLAIN); }
INLINE vec scaled_log(vec x, mask scaled) {
  /* x = 2^power (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2). */
  mask exponent = ((mask)x - (mask)VEC((real)0.7071067811865476)) & -(whole)LEAST_PLAIN;
  vec f = (vec)((mask)x - exponent) - 1;
  vec s = f / (f + 2), z = s * s; /* log(1 + f) = 2 atanh(s), and 2s = f - s f. */
  vec rest = mad_v(s, mad_v(z, POLYNOMIAL(z, LOG_TAIL), -f), f);
#if IS_DOUBLE /* AVX2 can neither shift signed 64-bit integers nor convert them. */
  bits biased = (bits)(exponent + (mask)VEC(1)) >> FRACTION_BITS;
  return mad_v((vec)(biased - (bits)scaled + (bits)ROUNDER) - (ROUNDER + BIAS), LN2, rest);
#else
  return mad_v(__builtin_convertvector(exponent - scaled * (whole)LEAST_PLAIN, vec),
               LN2 / LEAST_PLAIN, rest);
#endif
}
INLINE vec plain_log(vec x) { return scaled_log(x, (mask){0}); }
RARE vec careful_log(vec x) {
  mask is_tiny = ~is_plain(x);
  vec result = scaled_log(sel_v(is_tiny, x * LEAST_WITHOUT_FRACTION, x), is_tiny & FRACTION_BITS);
  result = sel_v(x < INFINITE, result, x);
  return sel_v(x <= 0, sel_v(x == 0, -INFINITE, __builtin_nanf("")), result);
}

/* From SERIES_FROM on, the gamma functions are a logarithm and a polynomial in 1 / x. */
INLINE vec large_lgamma(vec x, vec log, vec inverse) {
  vec series = POLYNOMIAL(BY_TYPE(inverse, inverse * inverse), LGAMMA_SERIES);
  return mad_v(x - 0.5f, log - 1, mad_v(inverse, series, (real)0.4189385332046727));
}
INLINE vec large_digamma(vec x, vec log, vec inverse) {
#if IS_DOUBLE
  vec series = mad_v(inverse, POLYNOMIAL(inverse * inverse, DIGAMMA_SERIES), 0.5);
#else
  vec series = POLYNOMIAL(inverse, 0.500001633, 0.083276644, 0.000536950769, -0.0105875338,
                          0.00480749562, -0.000819496582);
#endif
  return mad_v(-inverse, series, log);
}
/* Below that, a rational function with the zeros and the pole factored out. */
INLINE vec plain_lgamma(vec x, vec log) {
  mask is_small = x < SERIES_FROM, is_shifted = BY_TYPE((mask){0}, x >= 1);
  vec u = BY_TYPE(x, x - sel_v(is_shifted, 1, 0)); /* The ratio is lgamma(1 + u). */
  vec above = u * (u - 1) * POLYNOMIAL(u, LGAMMA_ABOVE);
  vec ratio = above / POLYNOMIAL(u, LGAMMA_BELOW);
  return sel_v(is_small, ratio - sel_v(is_shifted, 0, log), large_lgamma(x, log, 1 / x));
}
INLINE vec plain_digamma(vec x, vec log) {
  mask is_small = x < SERIES_FROM;
#if IS_DOUBLE
  vec above = POLYNOMIAL(x, DIGAMMA_ABOVE), below = POLYNOMIAL(x, DIGAMMA_BELOW);
  above *= x - DIGAMMA_ROOT - DIGAMMA_ROOT_REST;
#else
  vec above = POLYNOMIAL(x, 0.684166673, 1.85186642, 1.03864591, 0.113286593) * (x - 1.46163214f);
  vec below = POLYNOMIAL(x, 1, 1.44536549, 0.476889937, 0.0272200825);
#endif
  vec ratio = above / (x * below);
  return sel_v(is_small, ratio, large_digamma(x, log, 1 / x));
}

/* What log(1 + x) loses when the sum is rounded. */
INLINE vec lost_in_adding_one(vec x) { return (x - (1 + x - 1)) / (1 + x); }
INLINE vec plain_log1p(vec x) { return plain_log(1 + x) + lost_in_adding_one(x); }
RARE vec careful_log1p(vec x) {
  return careful_log(1 + x) + sel_v(is_plain(1 + x), lost_in_adding_one(x), 0);
}
/* Arguments that are not positive are rare, and left to the functions of one element. */
#define CAREFUL_GAMMA(name)                                                  \
  RARE vec careful_##name(vec x, vec log) {                                  \
    vec result = plain_##name(x, log);                                       \
    for (int lane = 0; lane < LANES; lane++)                                 \
      if (x[lane] <= 0) result[lane] = BY_TYPE(name##_f, name##_d)(x[lane]); \
    return result;                                                           \
  }
CAREFUL_GAMMA(lgamma) CAREFUL_GAMMA(digamma)

/* Each function comes for a vector and for a strip of them, and takes a short way if all arguments
   are easy. Both ways give an easy argument the same bits. Only the gamma functions read `log`.

   A strip is first computed as if all were easy, ABREAST vectors at a time, so that their
   chains of instructions overlap. If one was not easy, it is computed again. */
#define ABREAST 4 /* It divides STRIP. */
#define FOR_A_STRIP(name, is_easy, easily, otherwise)                                        \
  INTERLEAVED RARE void name##_strip(vec *restrict results, vec *xs, vec *logs, i64 count) { \
    for (i64 k = count; k % ABREAST; k++) xs[k] = xs[0], logs[k] = logs[0];                  \
    vec x = xs[0], log;                                                                      \
    mask are_easy = is_easy;                                                                 \
    for (i64 first = 0; !any(~are_easy); first += ABREAST) {                                 \
      if (first >= count) return;                                                            \
      UNROLLED for (int k = 0; k < ABREAST; k++) {                                           \
        x = xs[first + k], log = logs[first + k];                                            \
        are_easy &= is_easy, results[first + k] = easily;                                    \
      }                                                                                      \
    }                                                                                        \
    otherwise;                                                                               \
  }
#define SPECIAL(name, is_easy, easily, carefully)                      \
  INLINE vec name##_v(vec x, vec log) {                                \
    return __builtin_expect(!any(~(is_easy)), 1) ? easily : carefully; \
  }                                                                    \
  FOR_A_STRIP(name, is_easy, easily,                                   \
              for (i64 k = 0; k < count; k++) (x = xs[k], log = logs[k], results[k] = carefully))
SPECIAL(exp, abs_v(x) < BY_TYPE(87, 708), plain_exp(x), careful_exp(x))
SPECIAL(expm1, ~(mask){0}, any_expm1(x), x)
SPECIAL(tanh, ~(mask){0}, any_tanh(x), x)
SPECIAL(log, is_plain(x), plain_log(x), careful_log(x))
SPECIAL(log1p, is_plain(1 + x), plain_log1p(x), careful_log1p(x))
/* A strip of large arguments, as counts plus one are, has a way that is shorter still. */
#define GAMMA(name)                                                        \
  SPECIAL(any_##name, x > 0, plain_##name(x, log), careful_##name(x, log)) \
  INLINE vec name##_v(vec x, vec log) { return any_##name##_v(x, log); }   \
  FOR_A_STRIP(name, x >= SERIES_FROM, large_##name(x, log, 1 / x),         \
              any_##name##_strip(results, xs, logs, count))
GAMMA(lgamma) GAMMA(digamma)

/* Whether a strip differs from the one last `seen`, which it then becomes. */
INTERLEAVED RARE int is_new(const vec *xs, vec *restrict seen, i64 count, int is_first) {
  mask differs = {0};
  for (i64 k = 0; k < count; k++) {
    if (!is_first) differs |= (mask)xs[k] ^ (mask)seen[k];
    seen[k] = xs[k];
  }
  return is_first || any(differs != 0);
}
