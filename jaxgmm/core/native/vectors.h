// Eight-lane float arithmetic. Only functions marked AVX2 use those instructions,
// so the module loads on any x86-64 processor and can say whether it is supported.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstdint>

#define AVX2 __attribute__((target("avx2,fma,popcnt")))

namespace jaxgmm {

using Vec = __m256;
constexpr int kLanes = 8;
constexpr int kStrip = 4 * kLanes;  // rows that are worked on together

inline int64_t RoundUp(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

AVX2 inline Vec Splat(float value) { return _mm256_set1_ps(value); }
AVX2 inline Vec Load(const float* from) { return _mm256_loadu_ps(from); }
AVX2 inline void Store(float* to, Vec value) { _mm256_storeu_ps(to, value); }
AVX2 inline Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

// A mask for the first `count` lanes.
AVX2 inline __m256i FirstLanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

AVX2 inline float SumOfLanes(Vec value) {
  __m128 half = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

// Long sums are kept in double precision.
AVX2 inline void AddTo(double* total, Vec value) {
  _mm256_storeu_pd(total, _mm256_loadu_pd(total) + _mm256_cvtps_pd(_mm256_castps256_ps128(value)));
  _mm256_storeu_pd(total + 4, _mm256_loadu_pd(total + 4) + _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1)));
}

// 2^x for x <= 0, to about an ulp. NaN stays NaN; results stop at 2^-100, short of the subnormals.
AVX2 inline Vec Exp2(Vec x) {
  x = _mm256_max_ps(Splat(-100.f), x);
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  const Vec rounder = Splat(12582912.f + 127.f);
  const Vec rounded = x + rounder;
  const Vec f = x - (rounded - rounder);
  Vec series = Splat(1.5461445e-4f);  // interpolates 2^f at Chebyshev's nodes on [-1/2, 1/2]
  for (float term : {1.3400428e-3f, 9.6180567e-3f, 5.5503272e-2f, 2.4022651e-1f, 6.9314721e-1f, 1.f})
    series = Fma(series, f, Splat(term));
  return series * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(rounded), 23));
}

// log2(x) for positive, normal x, from the series of atanh. NaN stays NaN.
AVX2 inline Vec Log2(Vec x) {
  const __m256i bits = _mm256_castps_si256(x);
  const __m256i root_half = _mm256_set1_epi32(0x3f3504f3);
  const __m256i exponent = _mm256_srai_epi32(_mm256_sub_epi32(bits, root_half), 23);
  const Vec mantissa = _mm256_castsi256_ps(_mm256_sub_epi32(bits, _mm256_slli_epi32(exponent, 23)));
  const Vec t = (mantissa - Splat(1.f)) / (mantissa + Splat(1.f));
  Vec series = Splat(1.f / 9);
  for (float term : {1.f / 7, 1.f / 5, 1.f / 3, 1.f}) series = Fma(series, t * t, Splat(term));
  const Vec result = Fma(series * t, Splat(2.885390082f), _mm256_cvtepi32_ps(exponent));
  return _mm256_or_ps(result, _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
}

AVX2 inline void Transpose8x8(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int half = 0; half < 2; ++half) {
    Vec pair[4];  // four columns of rows i and i + 4
    for (int i = 0; i < 4; ++i)
      pair[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + i * from_stride + 4 * half)),
                                     _mm_loadu_ps(from + (i + 4) * from_stride + 4 * half), 1);
    const Vec low[2] = {_mm256_unpacklo_ps(pair[0], pair[1]), _mm256_unpacklo_ps(pair[2], pair[3])};
    const Vec high[2] = {_mm256_unpackhi_ps(pair[0], pair[1]), _mm256_unpackhi_ps(pair[2], pair[3])};
    float* out = to + 4 * half * to_stride;
    Store(out, _mm256_shuffle_ps(low[0], low[1], 0x44));
    Store(out + to_stride, _mm256_shuffle_ps(low[0], low[1], 0xee));
    Store(out + 2 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
    Store(out + 3 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0xee));
  }
}

// For each 8-bit mask, the positions of its set bits, a byte each.
constexpr std::array<uint64_t, 256> kSetBits = [] {
  std::array<uint64_t, 256> table{};
  for (int mask = 0; mask < 256; ++mask)
    for (int bit = 7; bit >= 0; --bit)
      if (mask >> bit & 1) table[mask] = table[mask] << 8 | bit;
  return table;
}();

// Subnormal numbers are slow, and XLA's own code flushes them to zero too.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
};

}  // namespace jaxgmm
