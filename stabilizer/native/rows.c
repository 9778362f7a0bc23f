/* The sums behind a row's entropy, in two passes. stats/formulas.py is the reference. */

#include <float.h>
#include <math.h>

#include "lanes.h"

#define FLOOR -60.0f
#define BITS_PER_NAT 1.44269504f

/* 2**x for x from FLOOR to 0. The polynomial is a least-squares fit on [-1/2, 1/2], good to 3e-9. */
static inline lanes power_of_two(lanes x) {
    static const float terms[] = {
        0.000153707048f, 0.00133998483f, 0.00961837325f, 0.0555032904f, 0.240226485f, 0.693147206f, 1,
    };
    __m256i whole = _mm256_cvtps_epi32(x);
    lanes rest = x - _mm256_cvtepi32_ps(whole), sum = all(terms[0]);
    for (int i = 1; i < 7; i++) sum = sum * rest + terms[i];
    return sum * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_add_epi32(whole, _mm256_set1_epi32(127)), 23));
}

/* The last few of a row's logits, filled up with hidden ones. */
static inline lanes last_few(const float *from, int64_t count) {
    lanes values = all(-INFINITY);
    for (int64_t i = 0; i < count; i++) values[i] = from[i];
    return values;
}

static inline float peak_of(const float *row, int64_t whole, lanes last) {
    lanes peaks = last, broken = _mm256_cmp_ps(last, last, _CMP_UNORD_Q);
    for (int64_t k = 0; k < whole; k += LANES) {
        lanes logits = load(row + k);
        peaks = _mm256_max_ps(peaks, logits);
        broken = _mm256_or_ps(broken, _mm256_cmp_ps(logits, logits, _CMP_UNORD_Q));
    }
    float peak = peaks[0];
    for (int i = 1; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    return _mm256_movemask_ps(broken) ? NAN : peak;
}

static inline void add_keys(lanes logits, lanes peak, lanes *weights, lanes *moments) {
    lanes bits = _mm256_max_ps(all(FLOOR), (logits - peak) * BITS_PER_NAT); /* in this order, NaN stays */
    lanes weight = power_of_two(bits);
    *weights += weight;
    *moments += weight * bits;
}

/* logits [rows, keys] -> out [3, rows]: the peak, the total and the moment. */
EXPORT int row_sums(const float *logits, int64_t rows, int64_t keys, float *out, int threads) {
    int64_t whole = keys / LANES * LANES;
#pragma omp parallel for num_threads(threads) if (rows * keys > 16384)
    for (int64_t r = 0; r < rows; r++) {
        const float *row = logits + r * keys;
        lanes last = last_few(row + whole, keys - whole), weights = {0}, moments = {0};
        float peak = peak_of(row, whole, last);
        lanes shift = all(peak == -INFINITY ? -FLT_MAX : peak);
        for (int64_t k = 0; k < whole; k += LANES) add_keys(load(row + k), shift, &weights, &moments);
        if (whole < keys) add_keys(last, shift, &weights, &moments);
        out[r] = peak;
        out[rows + r] = total(weights);
        out[2 * rows + r] = total(moments);
    }
    return 0;
}
