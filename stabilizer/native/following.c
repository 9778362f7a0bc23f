/* One step of block Lanczos for one weight. reparam/following.py gives the reasons, and is the reference. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "products.h"

#define SPAN (2 * LEADERS)
#define RIDGE 1e-5
#define TINY 1e-30

typedef struct {
    double at[SPAN][SPAN];
} Square;

static Square times(Square a, Square b) {
    Square c;
    for (int i = 0; i < SPAN; i++) {
        double row[SPAN] = {0};
        for (int k = 0; k < SPAN; k++)
#pragma omp simd
            for (int j = 0; j < SPAN; j++) row[j] += a.at[i][k] * b.at[k][j];
        memcpy(c.at[i], row, sizeof row);
    }
    return c;
}

static Square flipped(Square a) {
    Square b;
    for (int i = 0; i < SPAN; i++)
        for (int j = 0; j < SPAN; j++) b.at[i][j] = a.at[j][i];
    return b;
}

static Square over(Square a, double divisor) {
    double factor = 1 / divisor;
    for (int i = 0; i < SPAN; i++)
        for (int j = 0; j < SPAN; j++) a.at[i][j] *= factor;
    return a;
}

static Square eighth_power(Square a) {
    for (int i = 0; i < 3; i++) a = times(a, a);
    return a;
}

static Square unit_trace(Square a) {
    double trace = 0;
    for (int i = 0; i < SPAN; i++) trace += a.at[i][i];
    return over(a, trace);
}

/* In double precision: the rounding of a long sum of floats can exceed RIDGE, and then noise wins. */
static Square gram(const float *vectors, int64_t length) {
    Square products;
    for (int i = 0; i < SPAN; i += 3)
        for (int j = 0; j <= i; j += 3) {
            __m256d sums[3][3] = {0};
            for (int64_t c = 0; c < length; c += 4)
                for (int a = 0; a < 3; a++)
                    for (int b = 0; b < 3; b++)
                        sums[a][b] += _mm256_cvtps_pd(_mm_loadu_ps(vectors + (i + a) * length + c)) *
                                      _mm256_cvtps_pd(_mm_loadu_ps(vectors + (j + b) * length + c));
            for (int a = 0; a < 3; a++)
                for (int b = 0; b < 3; b++) {
                    __m256d sum = sums[a][b];
                    products.at[i + a][j + b] = products.at[j + b][i + a] = sum[0] + sum[1] + sum[2] + sum[3];
                }
        }
    return products;
}

/* The inverse of the Cholesky factor of the first `count` rows and columns; the rest is zero.
   In double precision, RIDGE is enough for any finite Gram matrix to have one. */
static Square whitening(Square gram, int count) {
    Square lower = {0}, inverse = {0};
    for (int i = 0; i < count; i++)
        for (int j = 0; j <= i; j++) {
            double rest = gram.at[i][j] + (i == j ? RIDGE * (gram.at[i][i] + TINY) : 0);
            for (int k = 0; k < j; k++) rest -= lower.at[i][k] * lower.at[j][k];
            lower.at[i][j] = i == j ? sqrt(rest) : rest / lower.at[j][j];
        }
    for (int i = 0; i < count; i++) {
        inverse.at[i][i] = 1 / lower.at[i][i];
        for (int k = 0; k < i; k++)
            for (int j = 0; j <= k; j++)
                inverse.at[i][j] -= inverse.at[i][i] * lower.at[i][k] * inverse.at[k][j];
    }
    return inverse;
}

/* The top eigenvector, of no set length, in the first row of an otherwise empty matrix. */
static Square top_eigenvector(Square small) {
    for (int round = 0; round < 3; round++) small = eighth_power(unit_trace(small));
    small = unit_trace(small);
    int top = 0;
    for (int i = 1; i < SPAN; i++) top = small.at[i][i] > small.at[top][top] ? i : top;
    Square chosen = {0};
    memcpy(chosen.at[0], small.at[top], sizeof chosen.at[0]);
    return times(chosen, small);
}

/* The weights on the span's vectors that give u (one row), and those that give the leaders. */
static void combinations(Square lengths, Square stretches, Square *best, Square *leading) {
    Square whiten = whitening(lengths, SPAN), small = times(times(whiten, stretches), flipped(whiten));
    Square top = top_eigenvector(small);
    top = over(top, sqrt(times(top, flipped(top)).at[0][0]));
    small = over(small, times(times(top, small), flipped(top)).at[0][0]);
    for (int i = 0; i < SPAN; i++) small.at[i][i] += 0.5;
    small = eighth_power(small);
    *best = times(top, whiten);
    *leading = times(times(whitening(times(small, flipped(small)), LEADERS), small), whiten);
}

/* out [length] = weights [SPAN] · vectors [SPAN, length]. Returns its length. */
static double combine(const double *weights, const float *vectors, int64_t length, float *out) {
    double square = 0;
    for (int64_t c = 0; c < length; c += LANES) {
        lanes sum = {0};
        for (int i = 0; i < SPAN; i++) sum += all(weights[i]) * load(vectors + i * length + c);
        store(out + c, sum);
        square += total(sum * sum);
    }
    return sqrt(square);
}

/* A matrix of zeros or NaNs says nothing, and must not spoil the vectors for the steps after it. */
static void keep_unit(const float *vector, int64_t count, double length, float *kept) {
    if (length > 0 && isfinite(length))
        for (int64_t i = 0; i < count; i++) kept[i] = vector[i] / (float)length;
}

static void shrink(float *values, int64_t count, float by) {
    for (int64_t i = 0; i < count; i++) values[i] /= by;
}

static float largest(const float *values, int64_t count) {
    float most = 0;
#pragma omp simd reduction(max : most)
    for (int64_t i = 0; i < count; i++) most = fabsf(values[i]) > most ? fabsf(values[i]) : most;
    return most;
}

/* Moves u [rows] and the leaders [LEADERS, columns] on, and sets sigma to |Wᵀu|. */
EXPORT int advance(const float *w, int64_t rows, int64_t columns, float *u, float *sigma, float *leaders,
                   int threads) {
    int64_t height = padded(rows), size = LEADERS * columns;
    int64_t bytes = (SPAN + 1) * (height + columns) * sizeof(float);
    float *left = aligned_alloc(sizeof(lanes), bytes);
    if (!left) return 1;
    float *right = (float *)memset(left, 0, bytes) + SPAN * height, *vector = right + SPAN * columns;
    int failed = there_and_back(w, rows, columns, leaders, left, right, threads);
    float square = largest(right, size);
    shrink(right, size, square);
    failed |= there_and_back(w, rows, columns, right, left + LEADERS * height, right + size, threads);
    shrink(right + size, size, square);
    if (!failed) {
        Square best, leading;
        combinations(gram(left, height), gram(right, columns), &best, &leading);
        double length = combine(best.at[0], left, height, vector);
        keep_unit(vector, rows, length, u);
        *sigma = combine(best.at[0], right, columns, vector) * square / length;
        if (!isnormal(*sigma)) failed = stretch(w, rows, columns, u, vector, sigma, threads);
        for (int v = 0; v < LEADERS; v++)
            keep_unit(vector, columns, combine(leading.at[v], right, columns, vector), leaders + v * columns);
    }
    free(left);
    return failed;
}
