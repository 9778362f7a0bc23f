/* A BLAS first copies the matrix into panels, which costs more than so little arithmetic does. These work on
   four rows in place, three vectors at a time: twelve sums are what the registers hold. */

#include "products.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define RUN 128 /* Rows that are summed apart from the rest, since rounding grows with the length of a sum. */

/* out [LEADERS, 4] = vectors [LEADERS, columns] · four rows */
static void dots(const float *vectors, const float *rows[4], int64_t columns, float out[LEADERS][4]) {
    for (int first = 0; first < LEADERS; first += 3) {
        lanes sums[3][4] = {0};
        for (int64_t c = 0; c < columns; c += LANES) {
            lanes given[3];
            for (int v = 0; v < 3; v++) given[v] = load(vectors + (first + v) * columns + c);
            for (int r = 0; r < 4; r++) {
                lanes entries = load(rows[r] + c);
                for (int v = 0; v < 3; v++) sums[v][r] += given[v] * entries;
            }
        }
        for (int v = 0; v < 3; v++) {
            lanes *four = sums[v];
            lanes halves = _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
            _mm_storeu_ps(out[first + v], _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
        }
    }
}

/* out [LEADERS, columns] += weights [LEADERS, 4] · four rows */
static void add_mixes(float weights[LEADERS][4], const float *rows[4], int64_t columns, float *out) {
    const float *row[4] = {rows[0], rows[1], rows[2], rows[3]};
    for (int first = 0; first < LEADERS; first += 3) {
        lanes shares[3][4];
        for (int v = 0; v < 3; v++)
            for (int r = 0; r < 4; r++) shares[v][r] = all(weights[first + v][r]);
        for (int64_t c = 0; c < columns; c += LANES) {
            __builtin_prefetch(row[3] + (1 + first / 3) * columns + c); /* the next four rows */
            lanes sums[3];
            for (int v = 0; v < 3; v++) sums[v] = load(out + (first + v) * columns + c);
            for (int r = 0; r < 4; r++) {
                lanes entries = load(row[r] + c);
                for (int v = 0; v < 3; v++) sums[v] += shares[v][r] * entries;
            }
            for (int v = 0; v < 3; v++) store(out + (first + v) * columns + c, sums[v]);
        }
    }
}

/* Each thread takes one piece of the rows. They are added in order, so every run gives the same bits. */
static int64_t first_row(int piece, int pieces, int64_t rows) {
    return least((rows + 3) / 4 * piece / pieces * 4, rows);
}

/* The four rows from `top` on. Past the end the last one repeats, and must be given no weight. */
static void find_rows(const float *w, int64_t rows, int64_t columns, int64_t top, const float *found[4]) {
    for (int r = 0; r < 4; r++) found[r] = w + least(top + r, rows - 1) * columns;
}

/* Each piece has a running sum [size], and after it the sum of the runs that have ended. */
static void end_run(float *running, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        store(running + size + i, load(running + size + i) + load(running + i));
        store(running + i, all(0));
    }
}

static void add_up(const float *parts, int pieces, int64_t size, float *out) {
    for (int64_t i = 0; i < size; i += LANES) {
        lanes sum = {0};
        for (int piece = 0; piece < pieces; piece++) sum += load(parts + (2 * piece + 1) * size + i);
        store(out + i, sum);
    }
}

int there_and_back(const float *w, int64_t rows, int64_t columns, const float *right, float *left,
                   float *back, int threads) {
    int64_t size = LEADERS * columns;
    float *parts = aligned_alloc(sizeof(lanes), 2 * threads * size * sizeof(float));
    if (!parts) return 1;
#pragma omp parallel for num_threads(threads)
    for (int piece = 0; piece < threads; piece++) {
        float *part = memset(parts + 2 * piece * size, 0, 2 * size * sizeof(float));
        int64_t end = first_row(piece + 1, threads, rows);
        for (int64_t top = first_row(piece, threads, rows); top < end; top += 4) {
            const float *four[4];
            float found[LEADERS][4];
            find_rows(w, rows, columns, top, four);
            dots(right, four, columns, found);
            for (int v = 0; v < LEADERS; v++) {
                for (int64_t r = rows - top; r < 4; r++) found[v][r] = 0;
                memcpy(left + v * padded(rows) + top, found[v], sizeof found[v]);
            }
            add_mixes(found, four, columns, part);
            if ((top + 4) % RUN == 0 || top + 4 >= end) end_run(part, size);
        }
    }
    add_up(parts, threads, size, back);
    free(parts);
    return 0;
}

int stretch(const float *w, int64_t rows, int64_t columns, const float *u, float *product, float *sigma,
            int threads) {
    float *parts = calloc(2 * threads * columns, sizeof(float));
    if (!parts) return 1;
#pragma omp parallel for num_threads(threads)
    for (int piece = 0; piece < threads; piece++) {
        float *part = parts + 2 * piece * columns;
        int64_t end = first_row(piece + 1, threads, rows);
        for (int64_t top = first_row(piece, threads, rows); top < end; top += 4) {
            const float *four[4];
            lanes shares[4];
            find_rows(w, rows, columns, top, four);
            for (int r = 0; r < 4; r++) shares[r] = all(top + r < rows ? u[top + r] : 0);
            for (int64_t c = 0; c < columns; c += LANES) {
                lanes sum = load(part + c);
                for (int r = 0; r < 4; r++) sum += shares[r] * load(four[r] + c);
                store(part + c, sum);
            }
            if ((top + 4) % RUN == 0 || top + 4 >= end) end_run(part, columns);
        }
    }
    add_up(parts, threads, columns, product);
    double square = 0;
#pragma omp simd reduction(+ : square)
    for (int64_t c = 0; c < columns; c++) square += (double)product[c] * product[c];
    *sigma = sqrt(square);
    free(parts);
    return 0;
}
