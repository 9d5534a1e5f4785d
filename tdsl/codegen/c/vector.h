/* Vectors of W lanes, and how they move to and from memory.
 *
 * Kernels compute in four types: vf, vd, vi and vl. A bool is a vi whose lanes are 0 or -1, a short
 * integer or the bits of an 8-bit float a vi, and a 16-bit float a vf. Instructions are written as inline
 * assembly, which gcc and clang spell alike and which spares us the 400 ms that immintrin.h takes to parse. */

typedef __INT8_TYPE__ i8;
typedef __UINT8_TYPE__ u8;
typedef __INT16_TYPE__ i16;
typedef __UINT16_TYPE__ u16;
typedef __INT32_TYPE__ i32;
typedef __UINT32_TYPE__ u32;
typedef __INT64_TYPE__ i64;
typedef __UINT64_TYPE__ u64;

#define INLINE static inline __attribute__((always_inline))
#if __has_attribute(noipa)
#define SHARED static __attribute__((noipa, unused))
#else
#define SHARED static __attribute__((noinline, used))
#endif
#define VECTOR(element, lanes) element __attribute__((vector_size((lanes) * sizeof(element))))
#define EACH(lane) for (int lane = 0; lane < W; lane++)
#define UNROLLED _Pragma("GCC unroll 32")
#define CONVERT __builtin_convertvector

#if defined(__AVX512F__)
#define W 16
#define REPEAT(x) {x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x}
#define LANES(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#define W 8
#define REPEAT(x) {x, x, x, x, x, x, x, x}
#define LANES(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define W 4
#define REPEAT(x) {x, x, x, x}
#define LANES(f) f(0), f(1), f(2), f(3)
#endif

typedef VECTOR(float, W) vf;
typedef VECTOR(double, W) vd;
typedef VECTOR(i32, W) vi;
typedef VECTOR(u32, W) vu;
typedef VECTOR(i64, W) vl;
typedef VECTOR(u64, W) vul;
typedef VECTOR(i8, W) vi8;
typedef VECTOR(u8, W) vu8;
typedef VECTOR(i16, W) vi16;
typedef VECTOR(u16, W) vu16;
/* One register's worth of 64-bit lanes. */
typedef VECTOR(double, W / 2) hd;
typedef VECTOR(i64, W / 2) hl;

#define ITSELF(x) (x)
#define IOTA ((vi){LANES(ITSELF)})
#if defined(__clang__)
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, LANES(f))
#define PICK(x, ...) __builtin_shufflevector(x, x, __VA_ARGS__)
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (vi){LANES(f)})
#define PICK(x, ...) __builtin_shuffle(x, (vi){__VA_ARGS__})
#endif

INLINE vf splat_f(float x) { return (vf)REPEAT(x); }
INLINE vd splat_d(double x) { return (vd)REPEAT(x); }
INLINE vi splat_i(i32 x) { return (vi)REPEAT(x); }
INLINE vl splat_l(i64 x) { return (vl)REPEAT(x); }

INLINE vi where_i(vi m, vi a, vi b) { return (m & a) | (~m & b); }
INLINE vf where_f(vi m, vf a, vf b) { return (vf)where_i(m, (vi)a, (vi)b); }
INLINE vl where_l(vi m, vl a, vl b) { return (CONVERT(m, vl) & a) | (~CONVERT(m, vl) & b); }
INLINE vd where_d(vi m, vd a, vd b) { return (vd)where_l(m, (vl)a, (vl)b); }

/* gcc compares and shuffles a vector that is wider than a register one lane at a time, so those go by halves. */
#define HALVES(type, half) union { type whole; half part[2]; }
#define EVEN(l) (2 * (l))
#define ZIP_LOW(l) ((l) / 2 + (l) % 2 * W)
#define ZIP_HIGH(l) (ZIP_LOW(l) + W / 2)
#define COMPARE_WIDE(name, type, half, op) \
  INLINE vi name(type a, type b) { \
    HALVES(type, half) x = {a}, y = {b}; \
    return SHUFFLE((vi)(x.part[0] op y.part[0]), (vi)(x.part[1] op y.part[1]), EVEN); \
  }
/* Takes a where `a op b` holds or a is NaN, and else b. */
#define CHOOSE_WIDE(name, type, half, op) \
  INLINE half name##_half(half a, half b) { hl m = (a op b) | (a != a); return (half)((m & (hl)a) | (~m & (hl)b)); } \
  INLINE type name(type a, type b) { \
    HALVES(type, half) x = {a}, y = {b}, r = {.part = {name##_half(x.part[0], y.part[0]), name##_half(x.part[1], y.part[1])}}; \
    return r.whole; \
  }
#define COMPARE(name, op) \
  INLINE vi name##_f(vf a, vf b) { return a op b; } \
  INLINE vi name##_i(vi a, vi b) { return a op b; } \
  COMPARE_WIDE(name##_d, vd, hd, op) \
  COMPARE_WIDE(name##_l, vl, hl, op)
COMPARE(eq, ==)
COMPARE(ne, !=)
COMPARE(lt, <)
COMPARE(le, <=)

#if W == 16
INLINE u16 bits_of(vi m) { u16 k; __asm__("vpmovd2m %1, %0" : "=k"(k) : "v"(m)); return k; }
#elif W == 8
INLINE u32 bits_of(vi m) { u32 k; __asm__("vmovmskps %1, %0" : "=r"(k) : "x"(m)); return k; }
#else
INLINE u32 bits_of(vi m) { return (m[0] & 1) | (m[1] & 2) | (m[2] & 4) | (m[3] & 8); }
#endif
INLINE int all_lanes(vi m) { return bits_of(m) == (1 << W) - 1; }

#if W > 4
INLINE vf unpack_float16(vu16 h) { vf x; __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(h)); return x; }
INLINE vu16 pack_float16(vf x) { vu16 h; __asm__("vcvtps2ph $0, %1, %0" : "=v"(h) : "v"(x)); return h; }
#elif defined(__aarch64__)
INLINE vf unpack_float16(vu16 h) { vf x; __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(h)); return x; }
INLINE vu16 pack_float16(vf x) { vu16 h; __asm__("fcvtn %0.4h, %1.4s" : "=w"(h) : "w"(x)); return h; }
#else
INLINE vf unpack_float16(vu16 h) {
  vi bits = CONVERT(h, vi), size = (bits & 0x7fff) << 13;
  vi normal = size + where_i(size >= 0x0f800000, splat_i(224 << 23), splat_i(112 << 23));
  vi tiny = (vi)(CONVERT(bits & 0x3ff, vf) * 0x1p-24f);
  return (vf)(where_i(size < 0x00800000, tiny, normal) | (bits & 0x8000) << 16);
}
INLINE vu16 pack_float16(vf x) {
  vi size = (vi)x & 0x7fffffff;
  vi normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  vi tiny = (vi)((vf)size + 0.5f) - 0x3f000000; /* the sum's last bit is worth 2^-24 */
  vi beyond = where_i(size > 0x7f800000, splat_i(0x7e00), splat_i(0x7c00));
  vi bits = where_i(size >= 0x47800000, beyond, where_i(size < 0x38800000, tiny, normal));
  return CONVERT(bits | ((vi)x >> 16 & 0x8000), vu16);
}
#endif

/* gcc widens a vector of bytes one lane at a time, and one of 16-bit lanes by halves. */
#if W > 4 && !defined(__clang__)
#define EXTENDED(x, move) ({ vi wide_; __asm__(move " %1, %0" : "=v"(wide_) : "vm"(x)); wide_; })
#else
#define EXTENDED(x, move) CONVERT(x, vi)
#endif
#define SHORT(name, stored, move) \
  INLINE vi unpack_##name(stored x) { return EXTENDED(x, move); } \
  INLINE stored pack_##name(vi x) { return CONVERT(x, stored); }
SHORT(int8, vi8, "vpmovsxbd")
SHORT(uint8, vu8, "vpmovzxbd")
SHORT(int16, vi16, "vpmovsxwd")
SHORT(float8_e4m3fn, vu8, "vpmovzxbd")
SHORT(float8_e5m2, vu8, "vpmovzxbd")
INLINE vi wrap_int8(vi x) { return (vi)((vu)x << 24) >> 24; }
INLINE vi wrap_uint8(vi x) { return x & 255; }
INLINE vi wrap_int16(vi x) { return (vi)((vu)x << 16) >> 16; }

INLINE vf unpack_bfloat16(vu16 h) { return (vf)((vu)EXTENDED(h, "vpmovzxwd") << 16); }
INLINE vu16 pack_bfloat16(vf x) {
  vu bits = (vu)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return CONVERT(where_i(x != x, splat_i(0x7fc0), (vi)rounded), vu16);
}
INLINE vi unpack_bool(vu8 x) { return unpack_uint8(x) != 0; }
INLINE vu8 pack_bool(vi x) { return CONVERT(x & 1, vu8); }
#define PACKING(name, stored, held) \
  INLINE held unpack_##name(stored x) { return CONVERT(x, held); } \
  INLINE stored pack_##name(held x) { return CONVERT(x, stored); }
PACKING(int32, vi, vi)
PACKING(int64, vl, vl)
PACKING(float32, vf, vf)
PACKING(float64, vd, vd)

/* Only AVX-512 converts a vector of floats to 64 bits. */
INLINE vl truncated(vf x) {
  return W == 8 && all_lanes((x < 0x1p31f) & (x > -0x1p31f)) ? CONVERT(CONVERT(x, vi), vl) : CONVERT(x, vl);
}

/* A format with so many `digits` after the point. What is too large for it becomes the code `top`. */
INLINE vi to_float8(vf x, int digits, int bias, int top) {
  vi size = (vi)x & 0x7fffffff, unit = splat_i((151 - bias - digits) << 23);
  vi normal = (size - ((127 - bias) << 23) + (1 << (22 - digits)) - 1 + (size >> (23 - digits) & 1)) >> (23 - digits);
  vi tiny = (vi)((vf)size + (vf)unit) - unit; /* the sum's last bit is worth the least subnormal */
  vi bits = where_i(size < (128 - bias) << 23, tiny, where_i(normal < top, normal, splat_i(top)));
  return where_i(size > 0x7f800000, splat_i(0x7f), bits) | ((vi)x >> 24 & 0x80);
}
INLINE vi to_float8_e4m3fn(vf x) { return to_float8(x, 3, 7, 0x7e); }
INLINE vi to_float8_e5m2(vf x) { return to_float8(x, 2, 15, 0x7c); }
/* Both go by way of float16. The carry out of the code of NaN fills that one's exponent. */
INLINE vf from_float8_e4m3fn(vi x) {
  vi size = x & 0x7f;
  return unpack_float16(CONVERT((x & 0x80) << 8 | (size | ((size + 1) & 0x80)) << 7, vu16)) * 256;
}
INLINE vf from_float8_e5m2(vi x) { return unpack_float16(CONVERT(x << 8, vu16)); }

/* Never move a vector by memcpy, which takes it for one wide integer. gcc 12 can crash on choosing between that
 * and 0, and stores a constant whose upper words are 0 as if its lower ones went on repeating. */
#define UNALIGNED(name, type) typedef type name __attribute__((aligned(1)))

/* Masked moves write nothing and never fault in the lanes that are off, and load 0 there. */
#define READ_LANES(x, p, m) \
  UNALIGNED(whole, __typeof__(x)); \
  if (all_lanes(m)) x = *(const whole *)p; else EACH(l) x[l] = m[l] ? p[l] : 0
#define WRITE_LANES(x, p, m) \
  UNALIGNED(whole, __typeof__(x)); \
  if (all_lanes(m)) *(whole *)p = x; else EACH(l) if (m[l]) p[l] = x[l]
#define BYTES(p, x) (*(char(*)[sizeof x])(p))
#if W == 16
#define READ_MASKED(move, x, p, m) __asm__(move " %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(BYTES(p, x)), "Yk"(bits_of(m)))
#define WRITE_MASKED(move, x, p, m) __asm__(move " %1, %0%{%2%}" : "+m"(BYTES(p, x)) : "v"(x), "Yk"(bits_of(m)))
#define READ_8(x, p, m) READ_MASKED("vmovdqu8", x, p, m)
#define READ_16(x, p, m) READ_MASKED("vmovdqu16", x, p, m)
#define READ_32(x, p, m) READ_MASKED("vmovdqu32", x, p, m)
#define WRITE_8(x, p, m) WRITE_MASKED("vmovdqu8", x, p, m)
#define WRITE_16(x, p, m) WRITE_MASKED("vmovdqu16", x, p, m)
#define WRITE_32(x, p, m) WRITE_MASKED("vmovdqu32", x, p, m)
#else
#define WRITE_8 WRITE_LANES
#define WRITE_16 WRITE_LANES
#define WRITE_32 WRITE_LANES
#if W == 8
/* AVX2 masks no load of narrower lanes than 32 bits. A page with one of the lanes in it can be read whole. */
#define READ_SHORT(masked, x, p, m) \
  if (bits_of(m) && (u64)(p) % 4096 <= 4096 - sizeof x) { \
    union { vu16 whole; __typeof__(x) lanes; } found; \
    vu16 spare; \
    __asm__("vextracti128 $1, %t2, %0; vpackssdw %0, %x2, %0; " masked \
            : "=&x"(found.whole), "=&x"(spare) : "x"(m), "m"(BYTES(p, x))); \
    x = found.lanes; \
  } else EACH(l) x[l] = m[l] ? p[l] : 0
#define READ_8(x, p, m) READ_SHORT("vpacksswb %0, %0, %0; vmovq %3, %1; vpand %1, %0, %0", x, p, m)
#define READ_16(x, p, m) READ_SHORT("vpand %3, %0, %0", x, p, m)
#define READ_32(x, p, m) __asm__("vpmaskmovd %1, %2, %0" : "=x"(x) : "m"(BYTES(p, x)), "x"(m))
#else
#define READ_8 READ_LANES
#define READ_16 READ_LANES
#define READ_32 READ_LANES
#endif
#endif

#define GATHERED(l) p[at[l]]
#define GATHER_LANES(x, p, at, m) if (all_lanes(m)) x = (__typeof__(x)){LANES(GATHERED)}; else EACH(l) if (m[l]) x[l] = p[at[l]]
#if W == 16 && !defined(WIDE) && !defined(__clang__) /* which has no operand for memory of any length */
#define GATHER_32(x, p, at, m) \
  u16 k = bits_of(m); \
  __asm__("vgatherdps (%2, %3, 4), %0%{%1%}" : "+&v"(x), "+Yk"(k) : "r"(p), "v"(at), "m"(*(const char(*)[])p))
#else
#define GATHER_32 GATHER_LANES
#endif

#define MEMORY(name, element, stored, held, read, write, gather) \
  typedef element name##_t; \
  UNALIGNED(name##_unaligned, stored); \
  INLINE held load_##name(const element *p) { return unpack_##name(*(const name##_unaligned *)p); } \
  INLINE held load_if_##name(const element *p, vi m) { stored x = {0}; read(x, p, m); return unpack_##name(x); } \
  INLINE held load_one_##name(const element *p) { return unpack_##name((stored)REPEAT(*p)); } \
  INLINE held gather_##name(const element *p, vindex at, vi m) { \
    stored x = {0}; \
    gather(x, p, at, m); \
    return unpack_##name(x); \
  } \
  INLINE void store_##name(element *p, held v) { *(name##_unaligned *)p = pack_##name(v); } \
  INLINE void store_if_##name(element *p, held v, vi m) { stored x = pack_##name(v); write(x, p, m); } \
  INLINE void store_one_##name(element *p, held v) { *p = pack_##name(v)[0]; } \
  INLINE void scatter_##name(element *p, vindex at, held v, vi m) { \
    stored x = pack_##name(v); \
    if (bits_of(m)) EACH(l) if (m[l]) p[at[l]] = x[l]; \
  }

/* A kernel defines WIDE when its offsets need 64 bits. */
#ifdef WIDE
typedef vl vindex;
typedef i64 index_t;
#define nonnegative(x) le_l(splat_l(0), x)
#else
typedef vi vindex;
typedef i32 index_t;
#define nonnegative(x) ((x) >= 0)
#endif
#define LANE CONVERT(IOTA, vindex)

MEMORY(bool, u8, vu8, vi, READ_8, WRITE_8, GATHER_LANES)
MEMORY(int8, i8, vi8, vi, READ_8, WRITE_8, GATHER_LANES)
MEMORY(uint8, u8, vu8, vi, READ_8, WRITE_8, GATHER_LANES)
MEMORY(int16, i16, vi16, vi, READ_16, WRITE_16, GATHER_LANES)
MEMORY(int32, i32, vi, vi, READ_32, WRITE_32, GATHER_32)
MEMORY(int64, i64, vl, vl, READ_LANES, WRITE_LANES, GATHER_LANES)
MEMORY(float8_e4m3fn, u8, vu8, vi, READ_8, WRITE_8, GATHER_LANES)
MEMORY(float8_e5m2, u8, vu8, vi, READ_8, WRITE_8, GATHER_LANES)
MEMORY(float16, u16, vu16, vf, READ_16, WRITE_16, GATHER_LANES)
MEMORY(bfloat16, u16, vu16, vf, READ_16, WRITE_16, GATHER_LANES)
MEMORY(float32, float, vf, vf, READ_32, WRITE_32, GATHER_32)
MEMORY(float64, double, vd, vd, READ_LANES, WRITE_LANES, GATHER_LANES)

#define scatter_add(p, at, v, m) do { vindex at_ = at; vi m_ = m; EACH(l) if (m_[l]) (p)[at_[l]] += (v)[l]; } while (0)

/* What is read in place of a row of padding. */
static double zero_row[4096] __attribute__((unused, aligned(64)));

/* p[0], p[2], p[4]…, from two loads that reach no further than the last of them. */
#if W == 8 /* gcc would take three slower instructions */
#define EVERY_OTHER(a, b) ({ \
    __auto_type x_ = a; \
    __asm__("vshufps $0xd8, %1, %0, %0; vpermpd $0xd8, %0, %0" : "+x"(x_) : "xm"(b)); \
    x_; \
  })
#else
#define EVEN_THEN_ODD(l) (2 * (l) + ((l) >= W / 2))
#define EVERY_OTHER(a, b) SHUFFLE(a, b, EVEN_THEN_ODD)
#endif
#define ZIP_HIGH_LATE(l) ZIP_HIGH((l) ^ 1)
#define load_pairs(name, p) EVERY_OTHER(load_##name(p), load_##name((p) + W - 1))
#define load_pairs_if(name, p, m) \
  EVERY_OTHER(load_if_##name(p, SHUFFLE(m, splat_i(0), ZIP_LOW)), load_if_##name((p) + W - 1, SHUFFLE(m, splat_i(0), ZIP_HIGH_LATE)))

#define store_pairs_if(name, p, x, m) do { \
    store_if_##name(p, SHUFFLE(x, x, ZIP_LOW), SHUFFLE(m, splat_i(0), ZIP_LOW)); \
    store_if_##name((p) + W, SHUFFLE(x, x, ZIP_HIGH), SHUFFLE(m, splat_i(0), ZIP_HIGH)); \
  } while (0)

/* The first `count` lanes, a constant. Up to eight bytes need no mask. */
#define load_first(name, p, count) ({ \
    u64 word_ = 0; \
    if ((count) * sizeof(name##_t) <= 8) __builtin_memcpy(&word_, p, (count) * sizeof(name##_t) & 15); \
    union { VECTOR(u64, sizeof(name##_unaligned) > 16 ? sizeof(name##_unaligned) / 8 : 2) words; name##_unaligned lanes; } x_ = {{word_}}; \
    (count) >= W ? load_##name(p) : (count) * sizeof(name##_t) <= 8 ? unpack_##name(x_.lanes) : load_if_##name(p, IOTA < (count)); \
  })

/* A gather from a table that two registers hold. */
#if W > 4 && !defined(WIDE) && !defined(__clang__)
#define look_up(name, p, size, at, m) ({ \
    __auto_type low_ = load_first(name, p, size); \
    __auto_type high_ = (size) > W ? load_first(name, (p) + W, (size) - W) : low_; \
    (__typeof__(low_))((vi)__builtin_shuffle(low_, high_, at) & (m)); \
  })
#else
#define look_up(name, p, size, at, m) gather_##name(p, at, m)
#endif

/* For each lane, the entry that its last four bits name. */
#if W == 16
INLINE vf one_of_16(vf table, vi at) { vf x; __asm__("vpermps %2, %1, %0" : "=v"(x) : "v"(at), "v"(table)); return x; }
#endif

/* Index arithmetic, on scalars and on vectors alike. A divisor is positive. */
#define SIGN(x) ((x) >> (8 * sizeof(x) == 64 ? 63 : 8 * sizeof(index_t) - 1))
#define floor_div(a, b) ({ __auto_type a_ = (a); (a_ + (SIGN(a_) & (1 - (b)))) / (b); })
#define floor_mod(a, b) ({ __auto_type r_ = (a) % (b); r_ + (SIGN(r_) & (b)); })
#define index_min(a, b) ({ __auto_type d_ = (a) - (b); (b) + (SIGN(d_) & d_); })
#define index_max(a, b) ({ __auto_type d_ = (a) - (b); (a) - (SIGN(d_) & d_); })
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 greatest(i64 a, i64 b) { return a > b ? a : b; }
INLINE index_t saturate(i64 x) { return sizeof(index_t) == 8 ? x : greatest(-0x7ff00000, least(x, 0x7ff00000)); }
