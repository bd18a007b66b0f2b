/* exp, log and their kin for vectors of floats. The polynomials are fitted for the least maximum
   relative error, which is 3e-8 or less. */

/* exp(x) = 2^power (1 + result), for x within the range that matters to float32. */
INLINE vec exp_parts(vec x, mask *power) {
  vec shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  *power = (mask)shifted - 0x4b400000;
  vec tail = (0.0013882518f * r + 0.00836653816f) * r + 0.0416672004f;
  return ((tail * r + 0.166665435f) * r + 0.5f) * (r * r) + r;
}
INLINE vec clipped(vec x, float low, float high) {
  return sel_v(x < low, low, sel_v(x > high, high, x));
}
INLINE vec two_to(mask power) { return (vec)((bits)(power + 127) << 23); }
INLINE vec exp_v(vec x) {
  mask power;
  vec rest = exp_parts(clipped(x, -105, 89), &power);
  /* In two factors, so that the result can be denormal or infinite. */
  return (rest + 1) * two_to(power >> 1) * two_to(power - (power >> 1));
}
INLINE vec expm1_v(vec x) {
  mask power;
  vec rest = exp_parts(clipped(x, -20, 89), &power), half = two_to(power - 1);
  return sel_v(power == 0, rest, (rest * half + (half - 0.5f)) * 2);
}
INLINE vec tanh_v(vec x) {
  vec grown = expm1_v(clipped(2 * abs_v(x), 0, 40));
  return with_sign(grown / (grown + 2), x);
}

/* log(x / 2^scaled), for x that is positive, finite and not denormal. */
INLINE vec scaled_log(vec x, mask scaled) {
  mask moved = (mask)x - 0x3f3504f3; /* So that the fraction is within sqrt(1/2) and sqrt(2). */
  vec f = (vec)((moved & 0x7fffff) + 0x3f3504f3) - 1, square = f * f;
  vec high = (0.0873483634f * f - 0.14307519f) * square + (0.149179747f * f - 0.165705086f);
  vec low = (0.199620721f * f - 0.250017552f) * square + (0.333339502f * f - 0.499999916f);
  vec power = __builtin_convertvector((moved >> 23) - scaled, vec);
  return power * 0.693147181f + ((high * (square * square) + low) * square + f);
}
INLINE mask is_plain(vec x) { return (mask)((bits)x + 0x800000) > 0xffffff; }
INLINE vec plain_log(vec x) { return scaled_log(x, (mask){0}); }

/* Below 4, a rational function with the zeros and the pole factored out; from 4, Stirling's
   series. One logarithm and one division serve both. */
INLINE vec plain_lgamma(vec x) {
  mask is_small = x < 4;
  vec log = plain_log(x);
  vec above = ((0.008685990192f * x + 0.174761967f) * x + 0.6501272367f) * x + 0.5772156485f;
  vec below = (0.002138946487f * x + 0.09096898202f) * x + 0.6925956411f;
  below = (below * x + 1.551200716f) * x + 1;
  vec ratio = sel_v(is_small, (x * x - x) * above, 1) / sel_v(is_small, below, x);
  vec z = ratio * ratio;
  vec tail = ratio * ((z * (1.f / 1260) - 1.f / 360) * z + 1.f / 12) + 0.418938533f;
  return sel_v(is_small, ratio - log, (x - 0.5f) * (log - 1) + tail);
}
INLINE vec plain_digamma(vec x) {
  mask is_small = x < 4;
  vec above = (0.00966520516f * x + 0.2577270086f) * x + 1.342108083f;
  vec below = (0.001877489177f * x + 0.08670962236f) * x + 0.7036323709f;
  above = (above * x + 1.96946156f) * x + 0.6841666749f;
  below = (below * x + 1.617246478f) * x + 1;
  vec from_root = x - 1.4616321325302124f - 1.24381499e-8f;
  vec ratio = sel_v(is_small, from_root * above, 1) / sel_v(is_small, x * below, x);
  vec z = ratio * ratio;
  vec series = ((z * (-1.f / 240) + 1.f / 252) * z - 1.f / 120) * z + 1.f / 12;
  return sel_v(is_small, ratio, plain_log(x) - (z * series + 0.5f * ratio));
}

/* The same for any argument: zero, negative, denormal, infinite or NaN. */
#define RARE static __attribute__((noinline, unused))
RARE vec careful_log(vec x) {
  mask is_tiny = x < 0x1p-126f;
  vec result = scaled_log(sel_v(is_tiny, x * 0x1p23f, x), is_tiny & 23);
  result = sel_v(x < INFINITE, result, x);
  return sel_v(x <= 0, sel_v(x == 0, -INFINITE, __builtin_nanf("")), result);
}
#define BY_LANE(name)                                                   \
  RARE vec careful_##name(vec x) {                                      \
    vec result = plain_##name(x);                                       \
    for (int lane = 0; lane < LANES; lane++)                            \
      if (!is_plain(x)[lane]) result[lane] = name##_f(x[lane]);         \
    return result;                                                      \
  }
BY_LANE(lgamma) BY_LANE(digamma)

/* Statements run first as if every argument were plain, with no branch, so that the compiler can
   interleave the functions. If one was not, they run again with the careful forms. */
#define HOPEFULLY(...)                                                         \
  mask hope = ~(mask){0};                                                      \
  { enum { is_careful = 0 }; __VA_ARGS__ }                                     \
  if (__builtin_expect(any(~hope), 0)) { enum { is_careful = 1 }; __VA_ARGS__ }
INLINE vec hoping(vec x, mask *hope) { return *hope &= is_plain(x), x; }
#define EITHER_FORM(name, x) (is_careful ? careful_##name(x) : plain_##name(hoping(x, &hope)))
#define log_v(x) EITHER_FORM(log, x)
#define lgamma_v(x) EITHER_FORM(lgamma, x)
#define digamma_v(x) EITHER_FORM(digamma, x)
#define log1p_v(x) log1p_either(x, is_careful, &hope)
INLINE vec log1p_either(vec x, int is_careful, mask *hope) {
  vec sum = 1 + x, lost = (x - (sum - 1)) / sum; /* What rounding the sum has cost. */
  if (is_careful) return careful_log(sum) + sel_v(is_plain(sum), lost, 0);
  return plain_log(hoping(sum, hope)) + lost;
}
