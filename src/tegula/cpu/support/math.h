// The common float32 functions without branches or calls, so that loops over them vectorise. Each is within two
// units in the last place. The polynomials are minimax fits over the reduced ranges.

//: tg_mad
// `a * b + c`, with one rounding where that is quick. The C compiler fuses nothing of its own accord.
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define tg_mad(a, b, c) _Generic((a) * (b), double: fma, default: fmaf)(a, b, c)
#else
#define tg_mad(a, b, c) ((a) * (b) + (c))
#endif

//: tg_linear tg_quadratic tg_cubic tg_quartic
// Polynomials in `x` by Horner's rule, with the constant term first.
#define tg_linear(x, a, b) tg_mad(x, b, a)
#define tg_quadratic(x, a, ...) tg_mad(x, tg_linear(x, __VA_ARGS__), a)
#define tg_cubic(x, a, ...) tg_mad(x, tg_quadratic(x, __VA_ARGS__), a)
#define tg_quartic(x, a, ...) tg_mad(x, tg_cubic(x, __VA_ARGS__), a)

//: TG_ROUNDER
// Adding this to a float rounds it to an integer `n`, and leaves `n + 254` in the low bits of the sum.
#define TG_ROUNDER (0x1.8p23f + 254)

//: tg_scale
// `fraction * 2^n`, for such a sum. Two factors, each with half of `n`, reach both the subnormals and infinity.
TG_FN float tg_scale(float fraction, float rounded, bool vanishes) {
  const u32 both = tg_bits_of_f32(rounded), first = both >> 1 << 23;
  const float result = fraction * tg_f32_of_bits(first) * tg_f32_of_bits((both << 23) - first);
  return vanishes ? 0 : result;
}

//: expf
#define expf tg_expf
TG_FN float tg_expf(float a) {
  const float x = tg_at_most(a, 89), rounded = tg_mad(x, 1.44269504f, TG_ROUNDER), n = rounded - TG_ROUNDER;
  const float r = tg_mad(n, 2.12194440e-4f, tg_mad(n, -0.693359375f, x));
  const float tail = tg_quartic(r, 0.49999994f, 0.1666652f, 0.041668396f, 0.008368797f, 0.0013814431f);
  return tg_scale(tg_quadratic(r, 1, 1, tail), rounded, a < -104);
}

//: tg_exp2_fraction
TG_FN float tg_exp2_fraction(float x, float rounded) {
  const float r = x - (rounded - TG_ROUNDER);
  const float tail = tg_cubic(r, 0.055503324f, 0.009618437f, 0.0013398875f, 0.0001535336f);
  return tg_cubic(r, 1, 0.6931472f, 0.24022648f, tail);
}

//: exp2f
#define exp2f tg_exp2f
TG_FN float tg_exp2f(float a) {
  const float x = tg_at_most(a, 129), rounded = x + TG_ROUNDER;
  return tg_scale(tg_exp2_fraction(x, rounded), rounded, a < -151);
}

//: tg_exp2_normal
// For a result that is known to be a normal number.
TG_FN float tg_exp2_normal(float x) {
  const float rounded = x + TG_ROUNDER;
  return tg_exp2_fraction(x, rounded) * tg_f32_of_bits((tg_bits_of_f32(rounded) - 127) << 23);
}

//: tg_at_most
TG_FN float tg_at_most(float a, float limit) { return limit < a ? limit : a; }

//: tg_logarithm
// `exponent * (high + low) + log(fraction) * factor`, for a fraction between the roots of 1/2 and of 2.
TG_FN float tg_logarithm(float a, float high, float low, float factor) {
  const bool tiny = a < 0x1p-126f;
  const u32 bits = tg_bits_of_f32(tiny ? a * 0x1p23f : a);
  const int n = (int)(bits - 0x3f3504f3) >> 23;
  const float f = tg_f32_of_bits(bits - ((u32)n << 23)) - 1, exponent = (float)n - (tiny ? 23.0f : 0.0f);
  const float far = tg_quartic(f, -0.16609024f, 0.14181761f, -0.1324343f, 0.12904815f, -0.07620988f);
  const float tail = tg_quartic(f, -0.49999988f, 0.33333325f, -0.25001585f, 0.20001978f, far);
  const float result = tg_mad(exponent, high, tg_mad(f, factor, tg_mad(f * f * factor, tail, exponent * low)));
  const float usual = a < TG_INFINITY ? result : a, special = a == 0 ? -TG_INFINITY : TG_NAN;
  return a > 0 ? usual : special;
}

//: logf
#define logf(a) tg_logarithm(a, 0.693359375f, -2.12194440e-4f, 1)

//: log2f
#define log2f(a) tg_logarithm(a, 1, 0, 1.44269504f)

//: tanhf
#define tanhf tg_tanhf
TG_FN float tg_tanhf(float a) {
  const float x = fabsf(a), s = x * x;
  const float tail = tg_quartic(s, -0.33333284f, 0.13331491f, -0.053743497f, 0.020650579f, -0.005717037f);
  const float near = tg_mad(x * s, tail, x), far = 1 - 2 / (tg_exp2_normal(tg_at_most(x, 10) * 2.88539008f) + 1);
  return copysignf(x < 0.625f ? near : far, a);
}

//: tg_sine
// Of `a` and a fraction of a turn more. The product of a float and 29 bits of 1/(2 pi) is exact as a double, so whole
// turns can be dropped piece by piece, however large the angle.
TG_FN float tg_sine(float a, double turns) {
  const double pieces[] = {0x1.45f306dp-3, 0x1.9391054p-32, 0x1.4fe13abp-61, 0x1.d1f534dp-90,
                           0x1.b81b6c5p-119, 0x1.5993c43p-150, 0x1.2083fcap-179};
#pragma GCC unroll 7
  for (int i = 0; i < 7; ++i) {
    turns += a * pieces[i] - rint(a * pieces[i]);
    turns -= rint(turns);
  }
  const double halves = rint(2 * turns), rest = (turns - halves / 2) * 6.283185307179586;
  const double x = rest * tg_mad(-2 * halves, halves, 1), s = x * x;
  const double tail = tg_quadratic(s, -1.9840893e-4, 2.7526576e-6, -2.3908418e-8);
  return (float)tg_mad(x * s, tg_quadratic(s, -0.166666666, 0.008333331, tail), x);
}

//: sinf
#define sinf tg_sinf
TG_FN float tg_sinf(float a) {
  const float result = tg_sine(a, 0);
  return a == 0 ? a : result;
}

//: cosf
#define cosf(a) tg_sine(a, 0.25)

//: erff
#define erff tg_erff
// As `1 - (1 - w/2)^2`, which damps the polynomial's error where the result nears one. Pairs of terms shorten its chain.
TG_FN float tg_erff(float a) {
  const float x = tg_at_most(fabsf(a), 4), s = x * x;
  const float top = tg_mad(s, 2.246191e-07f, tg_linear(x, 4.935947e-05f, -5.2304845e-06f));
  const float high =
      tg_quadratic(s, tg_linear(x, -0.0024041447f, 0.0005709381f), tg_linear(x, 0.00039728225f, -0.00022649141f), top);
  const float low =
      tg_quadratic(s, tg_linear(x, -0.08571847f, 0.033835478f), tg_linear(x, 0.013791707f, -0.003682822f), high);
  const float w = tg_quadratic(x, x, 0.12837918f, tg_mad(s, low, tg_linear(x, 0.31830847f, -0.19651479f)));
  return copysignf(tg_mad(w * -0.25f, w, w), a);
}

//: tg_fast_div_f32
// Where a loop divides by one number, the reciprocal leaves the loop. One correction restores exact quotients.
TG_FN float tg_fast_div_f32(float a, float b) {
#ifdef __FP_FAST_FMAF
  const float reciprocal = 1 / b, rough = a * reciprocal, fine = fmaf(fmaf(-rough, b, a), reciprocal, rough);
  return fabsf(fine) > 0 ? fine : rough;
#else
  return a / b;
#endif
}
