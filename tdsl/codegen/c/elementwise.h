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

/* What is rare, and most of float64, goes to the C library lane by lane. */
#define LIBRARY(name, type, call) static inline type name(type a) { EACH(l) a[l] = __builtin_##call(a[l]); return a; }
#define LIBRARY_2(name, type, call) \
  static inline type name(type a, type b) { EACH(l) a[l] = __builtin_##call(a[l], b[l]); return a; }
LIBRARY(tan_d, vd, tan) LIBRARY(asin_d, vd, asin) LIBRARY(acos_d, vd, acos) LIBRARY(atan_d, vd, atan)
LIBRARY(sinh_d, vd, sinh) LIBRARY(cosh_d, vd, cosh) LIBRARY(asinh_d, vd, asinh) LIBRARY(acosh_d, vd, acosh)
LIBRARY(atanh_d, vd, atanh) LIBRARY_2(pow_d, vd, pow) LIBRARY_2(atan2_d, vd, atan2) LIBRARY_2(hypot_d, vd, hypot)
LIBRARY_2(fmod_d, vd, fmod) LIBRARY_2(far_fmod, vf, fmodf)
LIBRARY(far_exp, vd, exp) LIBRARY(expm1_d, vd, expm1) LIBRARY(far_log, vd, log) LIBRARY(log1p_d, vd, log1p)
LIBRARY(erf_d, vd, erf) LIBRARY(sin_d, vd, sin) LIBRARY(cos_d, vd, cos)
LIBRARY(log2_d, vd, log2) LIBRARY(log10_d, vd, log10)
LIBRARY(far_sin, vf, sinf) LIBRARY(far_cos, vf, cosf)

#if W > 4
#define INSTRUCTION(name, text, mode) \
  INLINE vf name##_f(vf x) { vf r; __asm__(text "ps " mode " %1, %0" : "=v"(r) : "v"(x)); return r; } \
  INLINE hd name##_h(hd x) { hd r; __asm__(text "pd " mode " %1, %0" : "=v"(r) : "v"(x)); return r; } \
  INLINE vd name##_d(vd x) { \
    HALVES(vd, hd) a = {x}, r = {.part = {name##_h(a.part[0]), name##_h(a.part[1])}}; \
    return r.whole; \
  }
#if W == 16
#define ROUNDING "vrndscale"
#else
#define ROUNDING "vround"
#endif
INSTRUCTION(round, ROUNDING, "$8,") INSTRUCTION(floor, ROUNDING, "$9,") INSTRUCTION(ceil, ROUNDING, "$10,")
INSTRUCTION(sqrt, "vsqrt", "")
/* These two give b where either is NaN. */
INLINE vf larger(vf a, vf b) { vf r; __asm__("vmaxps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
INLINE vf smaller(vf a, vf b) { vf r; __asm__("vminps %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
#else
LIBRARY(round_f, vf, rintf) LIBRARY(floor_f, vf, floorf) LIBRARY(ceil_f, vf, ceilf) LIBRARY(sqrt_f, vf, sqrtf)
LIBRARY(round_d, vd, rint) LIBRARY(floor_d, vd, floor) LIBRARY(ceil_d, vd, ceil) LIBRARY(sqrt_d, vd, sqrt)
INLINE vf larger(vf a, vf b) { return where_f(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return where_f(a < b, a, b); }
#endif
INLINE vf clamped(vf x, float lo, float hi) { return smaller(splat_f(hi), larger(splat_f(lo), x)); }

INLINE vf maximum_f(vf a, vf b) { return where_f(a != a, a, larger(a, b)); }
INLINE vf minimum_f(vf a, vf b) { return where_f(a != a, a, smaller(a, b)); }
#if W > 4
INLINE vi maximum_i(vi a, vi b) { vi r; __asm__("vpmaxsd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
INLINE vi minimum_i(vi a, vi b) { vi r; __asm__("vpminsd %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
#else
INLINE vi maximum_i(vi a, vi b) { return where_i(b < a, a, b); }
INLINE vi minimum_i(vi a, vi b) { return where_i(a < b, a, b); }
#endif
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

/* The product of each lane's lower 32 bits with `by`. */
typedef VECTOR(u64, W / 2) hu;
INLINE hu long_product(hu x, u32 by) {
#if W > 4
  __asm__("vpmuludq %2, %1, %0" : "=v"(x) : "v"(x), "v"(by + (hu){0}));
  return x;
#else
  return (x & 0xffffffffu) * by;
#endif
}

static inline vl philox_l(vl key, vl low, vl high, vl half) {
  HALVES(vl, hu) k = {key}, l = {low}, h = {high}, first, second;
  UNROLLED for (int n = 0; n < 2; n++) {
    hu k0 = k.part[n], k1 = k0 >> 32, c0 = l.part[n], c1 = c0 >> 32, c2 = h.part[n], c3 = c2 >> 32;
    UNROLLED for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
      hu p0 = long_product(c0, 0xD2511F53u), p1 = long_product(c2, 0xCD9E8D57u);
      c0 = p1 >> 32 ^ c1 ^ k0, c1 = p1, c2 = p0 >> 32 ^ c3 ^ k1, c3 = p0;
    }
    first.part[n] = (c0 & 0xffffffffu) | c1 << 32, second.part[n] = (c2 & 0xffffffffu) | c3 << 32;
  }
  return where_l(eq_l(half, splat_l(0)), first.whole, second.whole);
}
