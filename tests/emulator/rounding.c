/* What NumPy lacks: a fused multiply-add, and arithmetic in each of the four rounding modes. */

#include <fenv.h>
#include <tgmath.h>

static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

#define EACH(result) for (int i = 0; i < n; i++) a[i] = result; break

/* `a` holds n elements of each operand in turn. The results replace the first. */
#define DEFINE(name, type)                                \
  void name(int operation, int mode, int n, type *a) {    \
    fesetround(modes[mode]);                              \
    switch (operation) {                                  \
      case 0: EACH(a[i] + a[n + i]);                      \
      case 1: EACH(a[i] - a[n + i]);                      \
      case 2: EACH(a[i] * a[n + i]);                      \
      case 3: EACH(a[i] / a[n + i]);                      \
      case 4: EACH(sqrt(a[i]));                           \
      case 5: EACH(1 / a[i]);                             \
      case 6: EACH(fma(a[i], a[n + i], a[2 * n + i]));    \
    }                                                     \
    fesetround(FE_TONEAREST);                             \
  }

DEFINE(float32, float)
DEFINE(float64, double)
