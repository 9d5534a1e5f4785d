/* All that a generated kernel includes. */
#include "vector.h"
#include "elementwise.h"
#include "functions.h"
#include "tiles.h"
#include "dot.h"
#include "threads.h"
