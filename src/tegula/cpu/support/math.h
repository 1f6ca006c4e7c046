// The common float32 functions without branches or calls, so that loops over them vectorise. Each is within two
// units in the last place. The polynomials are minimax fits over the reduced ranges.

//: TG_ROUNDER
// Adding this to a float below 2^22 rounds it to an integer, which then lies in the low bits of the sum.
#define TG_ROUNDER 12582912.0f

//: tg_scale
// `fraction * 2^n`, where `rounded` is `n + TG_ROUNDER`. Two steps reach both the subnormals and infinity.
TG_FN float tg_scale(float fraction, float rounded, bool vanishes) {
  const int n = (int)(tg_bits_of_f32(rounded) - tg_bits_of_f32(TG_ROUNDER)), half = n >> 1;
  const float result = fraction * tg_f32_of_bits((u32)(half + 127) << 23) * tg_f32_of_bits((u32)(n - half + 127) << 23);
  return vanishes ? 0 : result;
}

//: expf
#define expf tg_expf
TG_FN float tg_expf(float a) {
  const float x = a > 89 ? 89 : a, rounded = x * 1.44269504f + TG_ROUNDER, n = rounded - TG_ROUNDER;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float tail = 0.49999994f + r * (0.1666652f + r * (0.041668396f + r * (0.008368797f + r * 0.0013814431f)));
  return tg_scale(1 + (r + r * r * tail), rounded, a < -104);
}

//: exp2f
#define exp2f tg_exp2f
TG_FN float tg_exp2f(float a) {
  const float x = a > 129 ? 129 : a, rounded = x + TG_ROUNDER, r = x - (rounded - TG_ROUNDER);
  const float tail = 0.055503324f + r * (0.009618437f + r * (0.0013398875f + r * 0.0001535336f));
  return tg_scale(1 + r * (0.6931472f + r * (0.24022648f + r * tail)), rounded, a < -151);
}

//: tg_logarithm
// `exponent * (high + low) + log(fraction) * factor`, for a fraction between the roots of 1/2 and of 2.
TG_FN float tg_logarithm(float a, float high, float low, float factor) {
  const bool tiny = a < 0x1p-126f;
  const u32 bits = tg_bits_of_f32(tiny ? a * 0x1p23f : a);
  const int n = (int)(bits - 0x3f3504f3) >> 23;
  const float f = tg_f32_of_bits(bits - ((u32)n << 23)) - 1, exponent = (float)n - (tiny ? 23.0f : 0.0f);
  const float far = -0.16609024f + f * (0.14181761f + f * (-0.1324343f + f * (0.12904815f + f * -0.07620988f)));
  const float tail = -0.49999988f + f * (0.33333325f + f * (-0.25001585f + f * (0.20001978f + f * far)));
  const float result = exponent * high + (f * factor + (f * f * tail * factor + exponent * low));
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
  const float tail = -0.33333284f + s * (0.13331491f + s * (-0.053743497f + s * (0.020650579f + s * -0.005717037f)));
  const float near = x + x * s * tail, far = 1 - 2 / (expf(2 * x) + 1);
  return copysignf(x < 0.625f ? near : far, a);
}

//: erff
#define erff tg_erff
TG_FN float tg_erff(float a) {
  const float x = fabsf(a), s = x * x, t = (x > 4 ? 4 : x) - 1;
  const float tail = -0.026854444f + s * (0.005189535f + s * (-0.0008020841f + s * 7.889119e-05f));
  const float near = x + x * (0.12837916f + s * (-0.37612626f + s * (0.112836f + s * tail)));
  const float bend = -0.05987284f + t * (0.014269547f + t * (-0.0026346012f + t * 0.00026772797f));
  const float far = 1 - exp2f(-2.6684167f + t * (-3.8072243f + t * (-1.2163626f + t * bend)));
  return copysignf(x < 1 ? near : far, a);
}
