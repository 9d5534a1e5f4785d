/* Operations across lanes. */

#define add(a, b) ((a) + (b))
#define mul(a, b) ((a) * (b))
#define halves_added(t, x) ({ HALVES(v##t, h##t) both_ = {x}; both_.part[0] + both_.part[1]; })
#define first_half(t, x) ((HALVES(v##t, h##t)){.part = {x}}).whole
#define SELDOM(x) __builtin_expect(x, 0)
#define swap(a, b) do { void *other_ = a; a = b; b = other_; } while (0)

#if defined(__clang__)
#define PERMUTE(x, f) __builtin_shufflevector(x, x, LANES(f))
#else
INLINE vi permute_i(vi x, vl at) { return __builtin_shuffle(x, CONVERT(at, vi)); }
INLINE vl permute_l(vl x, vl at) {
  HALVES(vl, hl) a = {x}, i = {at};
  HALVES(vl, hl) r = {.part = {__builtin_shuffle(a.part[0], a.part[1], i.part[0]), __builtin_shuffle(a.part[0], a.part[1], i.part[1])}};
  return r.whole;
}
INLINE vf permute_f(vf x, vl at) { return __builtin_shuffle(x, CONVERT(at, vi)); }
INLINE vd permute_d(vd x, vl at) { return (vd)permute_l((vl)x, at); }
#define PERMUTE(x, f) _Generic(x, vf: permute_f, vd: permute_d, vi: permute_i, vl: permute_l)(x, (vl){LANES(f)})
#endif
#define ACROSS_1(l) ((l) ^ 1)
#define ACROSS_2(l) ((l) ^ 2)
#define ACROSS_4(l) (((l) ^ 4) % W)
#define ACROSS_8(l) (((l) ^ 8) % W)
#define BACK_1(l) (((l) + 15) % W)
#define BACK_2(l) (((l) + 14) % W)
#define BACK_4(l) (((l) + 12) % W)
#define BACK_8(l) (((l) + 8) % W)
#define LAST(l) (W - 1)

/* Leaves in every lane of x the combination of all of them. */
#define fold_lanes(combine, x) do { \
    if (W > 8) x = combine(x, PERMUTE(x, ACROSS_8)); \
    if (W > 4) x = combine(x, PERMUTE(x, ACROSS_4)); \
    x = combine(x, PERMUTE(x, ACROSS_2)); \
    x = combine(x, PERMUTE(x, ACROSS_1)); \
  } while (0)

/* Combines each lane of x with those before it and with `before`, which moves on to the last. */
#define prefix_lanes(combine, where, x, before) do { \
    x = where(IOTA >= 1, combine(x, PERMUTE(x, BACK_1)), x); \
    x = where(IOTA >= 2, combine(x, PERMUTE(x, BACK_2)), x); \
    if (W > 4) x = where(IOTA >= 4, combine(x, PERMUTE(x, BACK_4)), x); \
    if (W > 8) x = where(IOTA >= 8, combine(x, PERMUTE(x, BACK_8)), x); \
    x = combine(x, before); \
    before = PERMUTE(x, LAST); \
  } while (0)

/* Interleaving the first half of the rows with the second, log2(W) times over, transposes them. */
static __attribute__((noinline, unused)) void store_transposed(void *target, i64 stride, const vf *block, i64 count) {
  vf rows[W], next[W];
  UNROLLED EACH(r) rows[r] = block[r];
  UNROLLED for (int round = 1; round < W; round *= 2) {
    UNROLLED for (int r = 0; r < W / 2; r++) {
      next[2 * r] = SHUFFLE(rows[r], rows[r + W / 2], ZIP_LOW);
      next[2 * r + 1] = SHUFFLE(rows[r], rows[r + W / 2], ZIP_HIGH);
    }
    UNROLLED EACH(r) rows[r] = next[r];
  }
  UNROLLED EACH(r) if (r < count) store_float32((float *)target + r * stride, rows[r]);
}

/* A gather from `size` elements, whose places come from positions alone, or serve many rows. They often lie
 * within a vector's length of the first, on either side. */
#if W > 4 && !defined(WIDE) && !defined(__clang__)
#define gather_near(name, p, size, places, mask) ({ \
    const vi at_ = places, on_ = mask; \
    const i32 first_ = least(greatest((i64)at_[0] - W, 0), (size) - 2 * W); \
    const vi away_ = at_ - first_; \
    first_ >= 0 && !bits_of(on_ & ((away_ & -2 * W) != 0)) \
      ? (__typeof__(load_##name(p)))((vi)__builtin_shuffle(load_##name((p) + first_), load_##name((p) + first_ + W), away_) & on_) \
      : gather_##name(p, at_, on_); \
  })
#else
#define gather_near(name, p, size, places, mask) gather_##name(p, places, mask)
#endif
