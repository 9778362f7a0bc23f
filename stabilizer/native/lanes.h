/* Eight floats at a time, as AVX2 holds them. */

#include <immintrin.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define LANES 8

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static inline lanes load(const float *from) { return *(const lanes *)from; }
static inline void store(float *to, lanes values) { *(lanes *)to = values; }
static inline lanes all(float value) { return _mm256_set1_ps(value); }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline float total(lanes values) {
    __m128 half = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}
