/* Operations across lanes, the matrix micro-kernel, and the sharing of programs among threads. */

#define add(a, b) ((a) + (b))
#define mul(a, b) ((a) * (b))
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
#define ZIP_LOW(l) ((l) / 2 + (l) % 2 * W)
#define ZIP_HIGH(l) (ZIP_LOW(l) + W / 2)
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

/* Memory to fetch a line at a time while the multipliers are busy: `rows` of `width` bytes, `stride` apart. */
struct next_panel { const char *row; i64 stride, width, rows, done; };

INLINE void fetch_line(struct next_panel *c) {
  if (c->rows <= 0) return;
  __builtin_prefetch(c->row + c->done, 0, 2);
  if ((c->done += 64) >= c->width) c->done = 0, c->row += c->stride, c->rows--;
}

/* out = start + a b, or just a b where start is null; out and start have rows `stride` apart.
 * b is packed in panels, `panel` apart, that are VECTORS registers wide. ROWS by VECTORS sums stay
 * in registers over DEPTH terms, more of which would drift. Rows past m repeat the last, so out needs
 * room for them. Unless it is STRIDED, a_step is 1, and unless it is FETCHING there is no next panel.
 * The kernels of one file share it, and it is the same code whichever they are. */
#define DEPTH 256
#if __has_attribute(noipa)
#define SHARED static __attribute__((noipa))
#else
#define SHARED static __attribute__((noinline, used))
#endif
#define DEFINE_DOT(name, element, vector, fma, ROWS, VECTORS, STRIDED, FETCHING) \
  SHARED void name(element *out, const element *start, i64 stride, const element *a, \
      i64 a_row, i64 a_step, const element *b, i64 panel, i64 m, i64 k, i64 n, struct next_panel next_panel) { \
    enum { lanes = sizeof(vector) / sizeof(element) }; \
    for (i64 i = 0; i < m; i += ROWS) { \
      const element *rows[ROWS]; \
      UNROLLED for (int r = 0; r < ROWS; r++) rows[r] = a + least(i + r, m - 1) * a_row; \
      const element *strip = b; \
      for (i64 corner = i * stride, last = corner + n; corner < last; corner += VECTORS * lanes, strip += panel) { \
        const vector *column = (const vector *)strip; \
        const element *from = start; \
        i64 p = 0, at = 0; \
        do { \
          vector sums[ROWS][VECTORS] = {0}; \
          for (i64 end = least(p + DEPTH, k); p < end; p++, at += STRIDED ? a_step : 1, column += VECTORS) { \
            if (FETCHING && p % 4 == 0) fetch_line(&next_panel); \
            UNROLLED for (int r = 0; r < ROWS; r++) { \
              vector x = rows[r][at] - (vector){0}; \
              UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(x, column[v], sums[r][v]); \
            } \
          } \
          if (from) { \
            from += corner; \
            UNROLLED for (int r = 0; r < ROWS; r++, from += stride) { \
              __asm__("" : "+r"(from)); \
              UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = ((const vector *)from)[v] + sums[r][v]; \
            } \
          } \
          element *to = out + corner; \
          UNROLLED for (int r = 0; r < ROWS; r++, to += stride) { \
            __asm__("" : "+r"(to)); \
            UNROLLED for (int v = 0; v < VECTORS; v++) ((vector *)to)[v] = sums[r][v]; \
          } \
          from = out; \
        } while (p < k); \
      } \
    } \
  }

/* What the caller fixes once for each set of sizes. `*parallel` is GOMP_parallel, or null. */
struct call {
  void (**parallel)(void (*)(void *), void *, unsigned, unsigned);
  i64 threads, programs, sizes[];
};

struct job {
  const struct call *call;
  char *scratch;
  i64 workers, taken;
};

INLINE char *claim_scratch(struct job *job, i64 bytes) {
  return job->scratch + __atomic_fetch_add(&job->workers, 1, __ATOMIC_RELAXED) * bytes;
}

/* Hands out programs in runs, so that a thread that is held up delays little. */
INLINE int claim_programs(struct job *job, i64 *first, i64 *end) {
  i64 programs = job->call->programs, count = job->call->threads > 1 ? programs / (16 * job->call->threads) + 1 : programs;
  *first = __atomic_fetch_add(&job->taken, count, __ATOMIC_RELAXED);
  *end = least(*first + count, programs);
  return *first < programs;
}

INLINE void run_job(void (*worker)(void *), struct job *job) {
  if (job->call->threads > 1 && *job->call->parallel) (*job->call->parallel)(worker, job, job->call->threads, 0);
  else worker(job);
}
