/* The matrix micro-kernel. */

/* Memory to fetch a line at a time while the multipliers are busy: `rows` of `width` bytes, `stride` apart. */
struct next_panel { const char *row; i64 stride, width, rows, done; };

INLINE void fetch_line(struct next_panel *c) {
  if (c->rows <= 0) return;
  __builtin_prefetch(c->row + c->done, 0, 2);
  if ((c->done += 64) >= c->width) c->done = 0, c->row += c->stride, c->rows--;
}

/* Row i of the left operand begins at `i * row`, or else at `rows[i]`, where less than 0 stands for a row of
 * zeros. Its term p is at p, at `p * step` or at `steps[p]`, as the micro-kernel's WALK says. */
struct left { const void *at; i64 row, step; const i32 *rows, *steps; };
enum { ADJACENT, STRIDED, LISTED };

/* The right operand is cut into panels of columns, `panel` apart. The next tile lies `ahead` of this one. */
struct right { const void *at; i64 panel, ahead; };

/* out = start + a b, or just a b where start is null; out and start have rows `stride` apart.
 * ROWS by VECTORS sums stay in registers over DEPTH terms, more of which would drift. Rows past m repeat the
 * last, so out needs room for them. A panel has PANEL columns. 0 stands for as many as the sums have, in
 * scratch, which is packed from the `next_panel` that is fetched meanwhile if the micro-kernel is FETCHING.
 * The kernels of one file share it, and it is the same code whichever they are. */
#define DEPTH 256
#define DEFINE_DOT(name, element, vector, fma, ROWS, VECTORS, WALK, PANEL, FETCHING) \
  SHARED void name(element *out, const element *start, i64 stride, struct left a, struct right b, \
      i64 m, i64 k, i64 n, struct next_panel next_panel) { \
    enum { lanes = sizeof(vector) / sizeof(element), line = 64 / sizeof(element), across = VECTORS * lanes }; \
    enum { width = PANEL ? PANEL : across }; \
    UNALIGNED(loose, vector); \
    for (i64 i = 0, block = 0; i < m; i += ROWS, block++) { \
      const element *rows[ROWS]; \
      UNROLLED for (int r = 0; r < ROWS; r++) { \
        i64 row = least(i + r, m - 1), begins = a.rows ? a.rows[row] : row * a.row; \
        rows[r] = a.rows && begins < 0 ? (const element *)zero_row : (const element *)a.at + begins; \
      } \
      for (u64 j = 0; j < n; j += across) { \
        const element *columns[VECTORS], *from = start; \
        UNROLLED for (int v = 0; v < VECTORS; v++) { \
          u64 column = least(j + v * lanes, (n - 1) & -lanes); \
          columns[v] = (const element *)b.at + (PANEL ? column / width * b.panel + column % width : j / width * b.panel + v * lanes); \
        } \
        /* Each of the first blocks of rows fetches one line of the next tile for each term. */ \
        u64 wanted = j + block * line; \
        const element *fetched = block * line < across && wanted < n \
            ? (const element *)b.at + wanted / width * b.panel + wanted % width + b.ahead : columns[0]; \
        i64 p = 0, at = 0, down = 0, corner = i * stride + j; \
        do { \
          vector sums[ROWS][VECTORS] = {0}; \
          for (i64 end = least(p + DEPTH, k); p < end; p++, at += WALK == STRIDED ? a.step : 1, down += width) { \
            if (FETCHING && PANEL) __builtin_prefetch(fetched + down, 0, 2); \
            if (FETCHING && !PANEL && p % 4 == 0) fetch_line(&next_panel); \
            const i64 term = WALK == LISTED ? a.steps[p] : at; \
            UNROLLED for (int r = 0; r < ROWS; r++) { \
              vector x = rows[r][term] - (vector){0}; \
              UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = fma(x, *(const loose *)(columns[v] + down), sums[r][v]); \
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
