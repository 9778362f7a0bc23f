/* Products of a dense, row-major matrix with a few vectors. The number of columns is a multiple of LANES. */

#include "lanes.h"

#define LEADERS 12

/* These two return nonzero if they run out of memory. */

/* product [columns] = Wᵀu, and sigma [1] is its length. */
EXPORT int stretch(const float *w, int64_t rows, int64_t columns, const float *u, float *product,
                   float *sigma, int threads);

/* left [LEADERS, padded(rows)] = right·Wᵀ and back [LEADERS, columns] = left·W, reading W only once. */
int there_and_back(const float *w, int64_t rows, int64_t columns, const float *right, float *left,
                   float *back, int threads);

static inline int64_t padded(int64_t length) { return (length + LANES - 1) / LANES * LANES; }
