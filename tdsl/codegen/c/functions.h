/* The elementary functions. float32's fitted coefficients minimise the greatest relative error. */

#define POLYNOMIAL(x, ...) ({ \
    const float c_[] = {__VA_ARGS__}; /* the highest power first */ \
    vf sum_ = splat_f(c_[0]); \
    UNROLLED for (unsigned n_ = 1; n_ < sizeof c_ / sizeof *c_; n_++) sum_ = fma_f(sum_, x, splat_f(c_[n_])); \
    sum_; \
  })

/* exp(r) - 1 for |r| <= ln(2) / 2 is r + r² times this. */
#define EXP_TAIL 1.381461322e-03f, 8.368710074e-03f, 4.166838738e-02f, 1.666652069e-01f, 4.999999345e-01f

/* exp(r) 2^n, for a whole n that is `shifted` by 0x1.8p23. */
INLINE vf scaled_exp(vf r, vf shifted) {
  vf y = POLYNOMIAL(r, EXP_TAIL, 1.0f, 1.0f);
#if W == 16
  __asm__("vscalefps %2, %1, %0" : "=v"(y) : "v"(y), "v"(shifted - 0x1.8p23f));
#else
  vi power = (vi)shifted - 0x4b400000, half = power >> 1; /* in two steps, to reach both ends of the range */
  y = y * (vf)((half + 127) << 23) * (vf)((power - half + 127) << 23);
#endif
  return y;
}

INLINE vf less_ln2s(vf x, vf n) { return fma_f(n, splat_f(-1.428606820e-06f), fma_f(n, splat_f(-0.693145751953125f), x)); }

INLINE vf exp2_f(vf x) {
  vi vanishes = x <= -150.0f;
  x = smaller(splat_f(129.0f), (vf)((vi)x & ~vanishes));
  vf shifted = x + 0x1.8p23f;
  return (vf)((vi)scaled_exp((x - (shifted - 0x1.8p23f)) * 0.693147182f, shifted) & ~vanishes);
}

INLINE vf exp_f(vf x) {
  vi vanishes = x < -104.0f; /* kept out of the arithmetic, since some processors are slow to underflow */
  x = smaller(splat_f(89.0f), (vf)((vi)x & ~vanishes));
  vf shifted = fma_f(x, splat_f(1.442695041f), splat_f(0x1.8p23f));
  return (vf)((vi)scaled_exp(less_ln2s(x, shifted - 0x1.8p23f), shifted) & ~vanishes);
}

INLINE vf expm1_f(vf x) {
  vf near = copysign_f(fma_f(x * x, POLYNOMIAL(x, EXP_TAIL), x), x);
  return where_f(abs_f(x) < 0.34f, near, exp_f(x) - 1);
}

/* The last bits of `shifted` are the exponent of 2^n. Where that is infinite, the result is below every normal number. */
INLINE vf sigmoid_f(vf x) {
  x = clamped(-x, -20, 89);
  vf shifted = fma_f(x, splat_f(1.442695041f), splat_f(0x1.8p23f + 127)), n = shifted - (0x1.8p23f + 127);
  return 1 / fma_f(POLYNOMIAL(less_ln2s(x, n), EXP_TAIL, 1.0f, 1.0f), (vf)((vu)shifted << 23), splat_f(1));
}

/* The m between sqrt(1/2) and sqrt(2) for which x = m 2^e. */
INLINE vf near_1(vf x, vf *e) {
  vi tiny = x < 0x1p-126f, bits = (vi)where_f(tiny, x * 0x1p24f, x) - 0x3f3504f3;
  *e = CONVERT((bits >> 23) - (tiny & 24), vf);
  return (vf)((bits & 0x7fffff) + 0x3f3504f3);
}

/* A logarithm, from that of 2 in two parts, and that of e. Its base's powers come out exact. */
INLINE vf logarithm(vf x, float of_2, float rest_of_2, float of_e) {
  vf e, f = near_1(x, &e) - 1;
  vf s = f / (2 + f), z = s * s; /* log(m) = 2 atanh(s), and 2s = f - sf */
  vf y = fma_f(s, fma_f(z, POLYNOMIAL(z, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3), -f), f);
  y = fma_f(e, splat_f(of_2), fma_f(e, splat_f(rest_of_2), y * of_e));
  vf special = where_f(x == 0, splat_f(-INF), where_f(x < 0, splat_f(NOT_A_NUMBER), x));
  return where_f((x > 0) & (x < INF), y, special);
}
INLINE vf log_f(vf x) { return logarithm(x, 0.693145751953125f, 1.428606820e-06f, 1); }
INLINE vf log2_f(vf x) { return logarithm(x, 1, 0, 1.442695041f); }
INLINE vf log10_f(vf x) { return logarithm(x, 0.301025390625f, 4.605038981e-06f, 0.4342944819f); }

INLINE vf log1p_f(vf x) {
  vf u = 1 + x; /* the quotient undoes the rounding of this sum */
  return where_f((u == 1) | (u == INF), x, log_f(u) * (x / (u - 1)));
}

/* x P(x²) / Q(x²) below `edge`, where the function is within rounding of ±1. */
#define ODD_RATIO(x, edge, p, q) ({ \
    vf z_ = x * x; \
    where_f(abs_f(x) > edge, copysign_f(splat_f(1), x), clamped(x * POLYNOMIAL(z_, p) / POLYNOMIAL(z_, q), -1, 1)); \
  })
#define TANH_P 1.331910855e-08f, 2.058351071e-05f, 3.494036481e-03f, 1.337971960e-01f, 1.0f
#define TANH_Q 7.762035321e-07f, 3.283095888e-04f, 2.587108065e-02f, 4.671303485e-01f, 1.0f
#define ERF_P 2.050086251e-06f, 2.848834325e-04f, 3.765639125e-03f, 5.274879232e-02f, 1.904069548e-01f, 1.128379146f
#define ERF_Q 3.809174137e-05f, 1.162541274e-03f, 1.496926086e-02f, 1.141093177e-01f, 5.020765110e-01f, 1.0f
INLINE vf tanh_f(vf x) { return ODD_RATIO(x, 9.02f, TANH_P, TANH_Q); }
INLINE vf erf_f(vf x) { return ODD_RATIO(x, 3.92f, ERF_P, ERF_Q); }

/* sin(x + quarters * pi/2). The angle is reduced in float64, with pi/2 in two parts. */
INLINE vf turned_sin(vf x, int quarters) {
  vf shifted = fma_f(x, splat_f(0.636619772f), splat_f(0x1.8p23f));
  vd n = CONVERT(shifted - 0x1.8p23f, vd);
  vf r = CONVERT(CONVERT(x, vd) - n * 0x1.921fb544p0 - n * 6.077100506506192e-11, vf), z = r * r;
  vf sine = r * POLYNOMIAL(z, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f);
  vf cosine = POLYNOMIAL(z, -1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f);
  vi quadrant = (vi)shifted + quarters;
  return (vf)((vi)where_f((quadrant & 1) != 0, cosine, sine) ^ (quadrant & 2) << 30);
}
/* Each lane's own size picks its method, so that its value does not depend on its neighbours. */
#define PERIODIC(name, quarters) \
  INLINE vf name##_f(vf x) { \
    vi near = abs_f(x) < 1e5f; \
    vf y = turned_sin(x, quarters); \
    return all_lanes(near) ? y : where_f(near, y, far_##name(x)); \
  }
PERIODIC(sin, 0)
PERIODIC(cos, 1)
INLINE vf tan_f(vf x) { return sin_f(x) / cos_f(x); }

/* atan(q) - q for 0 <= q <= 1 is q³ times this polynomial in q². */
#define ATAN_TAIL 2.920675747e-03f, -1.636786376e-02f, 4.321175928e-02f, -7.552205953e-02f, \
  1.066600087e-01f, -1.421105439e-01f, 1.999377273e-01f, -3.333315273e-01f
INLINE vf atan2_f(vf y, vf x) {
  const float quarter = 1.570796371f, rest = -4.371139e-8f; /* of a turn, in two parts */
  vf a = abs_f(y), b = abs_f(x);
  vi steep = a > b;
  vf q = where_f(a == b, where_f(a == 0, a, splat_f(1)), where_f(steep, b, a) / where_f(steep, a, b)), z = q * q;
  vf angle = fma_f(q * z, POLYNOMIAL(z, ATAN_TAIL), q);
  vi left = (vi)x < 0;
  vf turns = where_f(steep, splat_f(1), (vf)(left & (vi)splat_f(2)));
  angle = fma_f(turns, splat_f(rest), where_f(steep ^ left, -angle, angle));
  return copysign_f(fma_f(turns, splat_f(quarter), angle), y);
}
INLINE vf atan_f(vf x) { return atan2_f(x, splat_f(1)); }
INLINE vf asin_f(vf x) { return atan2_f(x, sqrt_f((1 - x) * (1 + x))); }
INLINE vf acos_f(vf x) { return abs_f(atan2_f(sqrt_f((1 - x) * (1 + x)), x)); }

/* (exp(a) + sign exp(-a)) / 2, which is finite a little further than exp(a) is. */
INLINE vf hyperbolic(vf a, float sign) {
  vi far = a > 88.0f;
  vf e = exp_f(where_f(far, a * 0.5f, a)), half = e * 0.5f;
  return where_f(far, half * e, half + sign * 0.5f / e);
}
INLINE vf cosh_f(vf x) { return hyperbolic(abs_f(x), 1); }
INLINE vf sinh_f(vf x) {
  vf a = abs_f(x), z = a * a, near = fma_f(a * z, POLYNOMIAL(z, 1.0f / 362880, 1.0f / 5040, 1.0f / 120, 1.0f / 6), a);
  return copysign_f(where_f(a < 1, near, hyperbolic(a, -1)), x);
}

/* log(1 + near), or where a is so large that this is log(2a), that. */
INLINE vf area(vf a, vf near) {
  vi far = a > 1e9f;
  return log1p_f(where_f(far, a, near)) + (vf)(far & (vi)splat_f(0.693147182f));
}
INLINE vf asinh_f(vf x) { vf a = abs_f(x); return copysign_f(area(a, a + a * a / (1 + sqrt_f(1 + a * a))), x); }
INLINE vf acosh_f(vf x) { vf t = x - 1; return where_f(x < 1, splat_f(NOT_A_NUMBER), area(x, t + sqrt_f(t * (t + 2)))); }
INLINE vf atanh_f(vf x) { vf a = abs_f(x); return copysign_f(0.5f * log1p_f((a + a) / (1 - a)), x); }

INLINE vf hypot_f(vf x, vf y) {
  vf a = abs_f(x), b = abs_f(y), most = larger(a, b);
  vf scale = where_f(most > 0x1p60f, splat_f(0x1p-70f), where_f(most < 0x1p-40f, splat_f(0x1p100f), splat_f(1)));
  vf u = most * scale, v = smaller(b, a) * scale;
  return where_f((a == INF) | (b == INF), splat_f(INF), sqrt_f(fma_f(u, u, v * v)) / scale);
}

/* While the quotient is whole in float32, it is right or one too large, and the remainder is exact. */
INLINE vf fmod_f(vf x, vf y) {
  vf a = abs_f(x), b = abs_f(y), quotient = floor_f(a / b);
  vd rest = CONVERT(a, vd) - CONVERT(quotient, vd) * CONVERT(b, vd);
  vf r = CONVERT(rest, vf);
  vi near = (quotient < 0x1p23f) & (b < INF);
  r = copysign_f(where_f(r < 0, r + b, r), x);
  return all_lanes(near) ? r : where_f(near, r, far_fmod(x, y));
}

/* 2 ** (y (e + log2(m))), in float64, so that the powers which float32 holds come out exact. */
INLINE hd power_of_2(hd y, hd e, hd m) {
  const hd zero = {0}, s = (m - 1) / (m + 1), z = s * s;
  hd series = zero + 1.0 / 13;
  UNROLLED for (int n = 11; n > 0; n -= 2) series = fma_h(series, z, zero + 1.0 / n);
  hd power = y * fma_h(series, s * 2.8853900817779268, e);
  power = maximum_d_half(minimum_d_half(power, zero + 200), zero - 200);
  const hd shifted = power + 0x1.8p52, r = (power - (shifted - 0x1.8p52)) * 0.6931471805599453;
  double factorial = 362880;
  series = zero + 1 / factorial;
  UNROLLED for (int n = 9; n > 0; n--) series = fma_h(series, r, zero + 1 / (factorial /= n));
  return series * (hd)(((hu)shifted + 1023) << 52);
}

static inline vf pow_f(vf x, vf y) {
  vf a = abs_f(x), e, m = near_1(a, &e);
  e = where_f(a == 0, splat_f(-INF), where_f(a < INF, e, a));
  HALVES(vd, hd) ys = {CONVERT(y, vd)}, es = {CONVERT(e, vd)}, ms = {CONVERT(m, vd)}, powers;
  UNROLLED for (int n = 0; n < 2; n++) powers.part[n] = power_of_2(ys.part[n], es.part[n], ms.part[n]);
  vi whole = floor_f(y) == y, odd = whole & (abs_f(y) >= 1) & (floor_f(y * 0.5f) != y * 0.5f);
  vf r = where_f((y == 0) | (x == 1) | ((a == 1) & whole), splat_f(1), CONVERT(powers.whole, vf));
  return where_f((x < 0) & (a < INF) & ~whole, splat_f(NOT_A_NUMBER), where_f(odd, copysign_f(r, x), r));
}

/* float64's, by their series, for the usual arguments. Each lane's own size picks its method. */

#define LN2_HIGH 0x1.62e42fee00000p-1
#define LN2_REST 0x1.a39ef35793c76p-33
#define BY_HALVES(f, x) ({ HALVES(vd, hd) a_ = {x}, r_ = {.part = {f(a_.part[0]), f(a_.part[1])}}; r_.whole; })

/* exp(x) is *scale (1 + the result). */
INLINE hd exp_parts(hd x, hd *scale) {
  const hd zero = {0}, shifted = x * 0x1.71547652b82fep0 + 0x1.8p52, n = shifted - 0x1.8p52;
  const hd r = (x - n * LN2_HIGH) - n * LN2_REST;
  double factorial = 6227020800;
  hd series = zero + 1 / factorial;
  UNROLLED for (int k = 13; k > 2; k--) series = fma_h(series, r, zero + 1 / (factorial /= k));
  *scale = (hd)(((hu)shifted + 1023) << 52);
  return fma_h(r * r, series, r);
}
INLINE hd exp_h(hd x) { hd scale, rest = exp_parts(x, &scale); return (1 + rest) * scale; }
static inline vd exp_d(vd x) {
  vi near = lt_d(abs_d(x), splat_d(700));
  vd y = BY_HALVES(exp_h, x);
  return all_lanes(near) ? y : where_d(near, y, far_exp(x));
}
static inline vd sigmoid_d(vd x) { return 1 / (1 + exp_d(-x)); }

INLINE hd tanh_h(hd a) {
  hd scale, rest = exp_parts(2 * minimum_d_half(a, (hd){0} + 20), &scale), less_1 = fma_h(scale, rest, scale - 1);
  return less_1 / (less_1 + 2);
}
static inline vd tanh_d(vd x) { return copysign_d(BY_HALVES(tanh_h, abs_d(x)), x); }

INLINE hd log_h(hd x) {
  const hu bits = (hu)x + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd);
  const hd zero = {0}, e = (hd)(bits >> 52 | 0x4330000000000000) - (0x1p52 + 1023);
  const hd f = (hd)((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1, s = f / (2 + f), z = s * s;
  hd series = zero + 2.0 / 21;
  UNROLLED for (int n = 19; n > 1; n -= 2) series = fma_h(series, z, zero + 2.0 / n);
  return e * LN2_HIGH + (f + fma_h(s, fma_h(z, series, -f), e * LN2_REST));
}
static inline vd log_d(vd x) {
  vi near = le_d(splat_d(0x1p-1022), x) & lt_d(x, splat_d(INF));
  vd y = BY_HALVES(log_h, x);
  return all_lanes(near) ? y : where_d(near, y, far_log(x));
}
