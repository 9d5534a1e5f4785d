/* The elementwise operations, named for the type that they compute in: _f, _d, _i or _l. */

#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

#if W > 4 && defined(__clang__)
INLINE vf fma_f(vf a, vf b, vf c) {
#pragma STDC FP_CONTRACT ON
  return a * b + c;
}
INLINE hd fma_h(hd a, hd b, hd c) {
#pragma STDC FP_CONTRACT ON
  return a * b + c;
}
#elif W == 16
INLINE vf fma_f(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4); }
INLINE hd fma_h(hd a, hd b, hd c) { return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4); }
#elif W == 8
INLINE vf fma_f(vf a, vf b, vf c) { return __builtin_ia32_vfmaddps256(a, b, c); }
INLINE hd fma_h(hd a, hd b, hd c) { return __builtin_ia32_vfmaddpd256(a, b, c); }
#elif defined(__aarch64__)
INLINE vf fma_f(vf a, vf b, vf c) { __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b)); return c; }
INLINE hd fma_h(hd a, hd b, hd c) { __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b)); return c; }
#else
INLINE vf fma_f(vf a, vf b, vf c) { return a * b + c; }
INLINE hd fma_h(hd a, hd b, hd c) { return a * b + c; }
#endif
INLINE vd fma_d(vd a, vd b, vd c) { return a * b + c; }

/* What is rare, and everything in float64, goes to the C library lane by lane. */
#define LIBRARY(name, type, call) static inline type name(type a) { EACH(l) a[l] = __builtin_##call(a[l]); return a; }
#define LIBRARY_2(name, type, call) \
  static inline type name(type a, type b) { EACH(l) a[l] = __builtin_##call(a[l], b[l]); return a; }
#define BOTH(define, name) define(name##_f, vf, name##f) define(name##_d, vd, name)
BOTH(LIBRARY, tan) BOTH(LIBRARY, asin) BOTH(LIBRARY, acos) BOTH(LIBRARY, atan) BOTH(LIBRARY, sinh)
BOTH(LIBRARY, cosh) BOTH(LIBRARY, asinh) BOTH(LIBRARY, acosh) BOTH(LIBRARY, atanh)
BOTH(LIBRARY_2, fmod) BOTH(LIBRARY_2, pow) BOTH(LIBRARY_2, atan2) BOTH(LIBRARY_2, hypot)
LIBRARY(floor_d, vd, floor) LIBRARY(ceil_d, vd, ceil) LIBRARY(round_d, vd, rint) LIBRARY(sqrt_d, vd, sqrt)
LIBRARY(exp_d, vd, exp) LIBRARY(expm1_d, vd, expm1) LIBRARY(log_d, vd, log) LIBRARY(log1p_d, vd, log1p)
LIBRARY(tanh_d, vd, tanh) LIBRARY(erf_d, vd, erf) LIBRARY(sin_d, vd, sin) LIBRARY(cos_d, vd, cos)
LIBRARY(log2_d, vd, log2) LIBRARY(log10_d, vd, log10)
LIBRARY(far_sin, vf, sinf) LIBRARY(far_cos, vf, cosf)

#if W > 4
#define INSTRUCTION(name, text) INLINE vf name(vf x) { vf r; __asm__(text " %1, %0" : "=v"(r) : "v"(x)); return r; }
#if W == 16
#define ROUNDING "vrndscaleps"
#else
#define ROUNDING "vroundps"
#endif
INSTRUCTION(round_f, ROUNDING " $8,") INSTRUCTION(floor_f, ROUNDING " $9,") INSTRUCTION(ceil_f, ROUNDING " $10,")
INSTRUCTION(sqrt_f, "vsqrtps")
/* These two give b where either is NaN. */
INLINE vf larger(vf a, vf b) { vf r; __asm__("vmaxps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
INLINE vf smaller(vf a, vf b) { vf r; __asm__("vminps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
#else
LIBRARY(round_f, vf, rintf) LIBRARY(floor_f, vf, floorf) LIBRARY(ceil_f, vf, ceilf) LIBRARY(sqrt_f, vf, sqrtf)
INLINE vf larger(vf a, vf b) { return where_f(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return where_f(a < b, a, b); }
#endif
INLINE vf clamped(vf x, float lo, float hi) { return smaller(splat_f(hi), larger(splat_f(lo), x)); }

INLINE vf maximum_f(vf a, vf b) { return where_f(a != a, a, larger(a, b)); }
INLINE vf minimum_f(vf a, vf b) { return where_f(a != a, a, smaller(a, b)); }
INLINE vi maximum_i(vi a, vi b) { return where_i(b < a, a, b); }
INLINE vi minimum_i(vi a, vi b) { return where_i(a < b, a, b); }
CHOOSE_WIDE(maximum_d, vd, hd, >) CHOOSE_WIDE(minimum_d, vd, hd, <)
CHOOSE_WIDE(maximum_l, vl, hl, >) CHOOSE_WIDE(minimum_l, vl, hl, <)

#define FLOATING(t, type, bits, sign) \
  INLINE type abs_##t(type x) { return (type)((bits)x & ~(sign)); } \
  INLINE type copysign_##t(type x, type y) { return (type)((bits)abs_##t(x) | ((bits)y & (sign))); } \
  INLINE type mul_zero_##t(type a, type b) { return where_##t(eq_##t(a, splat_##t(0)), a, a * b); } \
  INLINE type rsqrt_##t(type x) { return 1 / sqrt_##t(x); }
FLOATING(f, vf, vu, 0x80000000u)
FLOATING(d, vd, vul, 0x8000000000000000u)

/* Division by 0 gives 0, and the least integer over -1 wraps, where the instruction would trap. */
#define INTEGER(t, type, top) \
  INLINE type abs_##t(type x) { return (x ^ x >> top) - (x >> top); } \
  INLINE type floordiv_##t(type a, type b) { \
    vi plain = ne_##t(b, splat_##t(0)) & ne_##t(b, splat_##t(-1)); \
    type d = where_##t(plain, b, splat_##t(1)), q = a / d, r = a - q * d; \
    return where_##t(plain, q + (((r | -r) & (r ^ d)) >> top), a * b); \
  } \
  INLINE type mod_##t(type a, type b) { return where_##t(eq_##t(b, splat_##t(0)), b, a - floordiv_##t(a, b) * b); } \
  INLINE type shl_##t(type a, type n) { return where_##t(eq_##t(n & top, n), a << (n & top), splat_##t(0)); } \
  INLINE type shr_##t(type a, type n) { return a >> where_##t(eq_##t(n & top, n), n, splat_##t(top)); } \
  static inline type pow_##t(type a, type n) { \
    vi negative = lt_##t(n, splat_##t(0)); \
    type r = where_##t(negative & ne_##t(abs_##t(a), splat_##t(1)), splat_##t(0), splat_##t(1)); \
    for (n = where_##t(negative, n & 1, n); !all_lanes(eq_##t(n, splat_##t(0))); n >>= 1, a *= a) \
      r *= 1 + (a - 1) * (n & 1); \
    return r; \
  }
INTEGER(i, vi, 31)
INTEGER(l, vl, 63)

static inline vl philox_l(vl key, vl low, vl high, vl half) {
  const u64 word = 0xffffffffu;
  vul k0 = (vul)key, k1 = (vul)key >> 32, c0 = (vul)low, c1 = (vul)low >> 32, c2 = (vul)high, c3 = (vul)high >> 32;
  for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    vul p0 = (c0 & word) * 0xD2511F53u, p1 = (c2 & word) * 0xCD9E8D57u;
    c0 = p1 >> 32 ^ c1 ^ k0, c1 = p1, c2 = p0 >> 32 ^ c3 ^ k1, c3 = p0;
  }
  return where_l(eq_l(half, splat_l(0)), (vl)((c0 & word) | c1 << 32), (vl)((c2 & word) | c3 << 32));
}

/* float32's elementary functions. The fitted coefficients minimise the greatest relative error. */

#define POLYNOMIAL(x, ...) ({ \
    const float c_[] = {__VA_ARGS__}; /* the highest power first */ \
    vf sum_ = splat_f(c_[0]); \
    UNROLLED for (unsigned n_ = 1; n_ < sizeof c_ / sizeof *c_; n_++) sum_ = fma_f(sum_, x, splat_f(c_[n_])); \
    sum_; \
  })

/* exp(r) - 1 for |r| <= ln(2) / 2 is r + r² times this. */
#define EXP_TAIL 1.381461322e-03f, 8.368710074e-03f, 4.166838738e-02f, 1.666652069e-01f, 4.999999345e-01f

INLINE vf exp_f(vf x) {
  vi vanishes = x < -104.0f; /* kept out of the arithmetic, since some processors are slow to underflow */
  x = smaller(splat_f(89.0f), (vf)((vi)x & ~vanishes));
  vf shifted = fma_f(x, splat_f(1.442695041f), splat_f(0x1.8p23f)), n = shifted - 0x1.8p23f;
  vf r = fma_f(n, splat_f(-1.428606820e-06f), fma_f(n, splat_f(-0.693145751953125f), x));
  vf y = POLYNOMIAL(r, EXP_TAIL, 1.0f, 1.0f);
#if W == 16
  __asm__("vscalefps %2, %1, %0" : "=v"(y) : "v"(y), "v"(n));
#else
  vi power = (vi)shifted - 0x4b400000, half = power >> 1; /* in two steps, to reach both ends of the range */
  y = y * (vf)((half + 127) << 23) * (vf)((power - half + 127) << 23);
#endif
  return (vf)((vi)y & ~vanishes);
}

INLINE vf expm1_f(vf x) {
  vf near = copysign_f(fma_f(x * x, POLYNOMIAL(x, EXP_TAIL), x), x);
  return where_f(abs_f(x) < 0.34f, near, exp_f(x) - 1);
}

INLINE vf sigmoid_f(vf x) { return 1 / (1 + exp_f(-x)); }
static inline vd sigmoid_d(vd x) { return 1 / (1 + exp_d(-x)); }

/* A logarithm, from that of 2 in two parts, and that of e. Its base's powers come out exact. */
INLINE vf logarithm(vf x, float of_2, float rest_of_2, float of_e) {
  vi tiny = x < 0x1p-126f;
  vi bits = (vi)where_f(tiny, x * 0x1p24f, x) - 0x3f3504f3; /* x = m 2^e, with m between sqrt(1/2) and sqrt(2) */
  vf e = CONVERT((bits >> 23) - (tiny & 24), vf), f = (vf)((bits & 0x7fffff) + 0x3f3504f3) - 1;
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
