// AVX2 arithmetic on eight floats or four doubles. Only functions marked AVX2 use those instructions,
// so the module loads on any x86-64 processor and can say whether it is supported.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#define AVX2 __attribute__((target("avx2,fma,popcnt")))

namespace jaxgmm {

inline int64_t RoundUp(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

template <typename T>
struct Lanes {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kLanes = 32 / sizeof(T);
  static constexpr int kStrip = 4 * kLanes;  // rows that are worked on together
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr T kMost = std::numeric_limits<T>::max(), kInfinity = std::numeric_limits<T>::infinity();
  using Whole = std::conditional_t<kSingle, int32_t, int64_t>;
  typedef T Vec __attribute__((vector_size(32)));
  typedef Whole Bits __attribute__((vector_size(32)));

  AVX2 static Vec Splat(T value) { return value - Vec{}; }

  AVX2 static Vec Load(const T* from) {
    Vec value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }

  // The first `count` lanes, and zeros; nothing beyond them is read.
  AVX2 static Vec LoadFirst(const T* from, int count) {
    if constexpr (kSingle) return _mm256_maskload_ps(from, __m256i(Bits{0, 1, 2, 3, 4, 5, 6, 7} < count));
    else return _mm256_maskload_pd(from, __m256i(Bits{0, 1, 2, 3} < count));
  }

  AVX2 static void Store(T* to, Vec value) {
    if constexpr (kSingle) _mm256_storeu_ps(to, value);
    else _mm256_storeu_pd(to, value);
  }

  AVX2 static Vec Fma(Vec a, Vec b, Vec c) {
    if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c);
    else return _mm256_fmadd_pd(a, b, c);
  }

  // Where either is NaN, these give `b`.
  AVX2 static Vec Max(Vec a, Vec b) {
    if constexpr (kSingle) return _mm256_max_ps(a, b);
    else return _mm256_max_pd(a, b);
  }
  AVX2 static Vec Min(Vec a, Vec b) { return a < b ? a : b; }

  AVX2 static Vec Keep(Bits mask, Vec value) { return Vec(mask & Bits(value)); }

  AVX2 static int Signs(Bits mask) {
    if constexpr (kSingle) return _mm256_movemask_ps(Vec(mask));
    else return _mm256_movemask_pd(Vec(mask));
  }

  AVX2 static T SumOfLanes(Vec v) {
    if constexpr (kSingle) return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    else return (v[0] + v[2]) + (v[1] + v[3]);
  }

  // Long sums are kept in double precision.
  AVX2 static void AddTo(double* total, Vec value) {
    if constexpr (kSingle) {
      Lanes<double>::AddTo(total, _mm256_cvtps_pd(_mm256_castps256_ps128(value)));
      Lanes<double>::AddTo(total + 4, _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1)));
    } else {
      Store(total, Load(total) + value);
    }
  }

  // Adding this to a small number rounds it to an integer, and leaves that in the low bits.
  static constexpr T kRounder = T(3ll << (kMantissa - 1));

  // 2^x for x <= 0, to about an ulp. NaN stays NaN; results stop well short of the subnormals.
  AVX2 static Vec Exp2(Vec x) {
    x = Max(Splat(kSingle ? -100 : -900), x);
    const Vec rounder = Splat(kRounder + (std::numeric_limits<T>::max_exponent - 1));
    const Vec rounded = x + rounder;
    const Vec f = x - (rounded - rounder);
    Vec series;
    if constexpr (kSingle) {
      series = Splat(1.5461445e-4f);  // interpolates 2^f at Chebyshev's nodes on [-1/2, 1/2]
      for (T term : {1.3400428e-3f, 9.6180567e-3f, 5.5503272e-2f, 2.4022651e-1f, 6.9314721e-1f, 1.f})
        series = Fma(series, f, Splat(term));
    } else {
      constexpr auto kTaylor = [] {
        std::array<double, 13> terms{1};
        for (int n = 1; n < 13; ++n) terms[n] = terms[n - 1] * 0.6931471805599453 / n;
        return terms;
      }();
      series = Splat(kTaylor[12]);
      for (int n = 11; n >= 0; --n) series = Fma(series, f, Splat(kTaylor[n]));
    }
    return series * Vec(Bits(rounded) << kMantissa);
  }

  // log2(x) for positive, normal x, from the series of atanh. NaN stays NaN.
  AVX2 static Vec Log2(Vec x) {
    const Bits exponent = (Bits(x) - Bits(Splat(0.7071067811865476))) >> kMantissa;
    const Vec mantissa = Vec(Bits(x) - (exponent << kMantissa));
    const Vec t = (mantissa - 1) / (mantissa + 1);
    Vec series = {};
    for (int n = kSingle ? 9 : 21; n > 0; n -= 2) series = Fma(series, t * t, Splat(T(1) / n));
    const Vec whole = Vec(Bits(Splat(kRounder)) + exponent) - kRounder;
    return Vec(Bits(Fma(series * t, Splat(2.8853900817779268), whole)) | (x != x));
  }

  // Of a square of kLanes rows.
  AVX2 static void Transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
    constexpr int kHalf = kLanes / 2;
    for (int half = 0; half < 2; ++half) {
      Vec pair[kHalf];  // half of the columns of rows i and i + kHalf
      for (int i = 0; i < kHalf; ++i) {
        const T* const low = from + i * from_stride + kHalf * half;
        pair[i] = Vec(_mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(low + kHalf * from_stride),
                                          reinterpret_cast<const __m128i*>(low)));
      }
      T* const out = to + kHalf * half * to_stride;
      if constexpr (kSingle) {
        const Vec low[2] = {_mm256_unpacklo_ps(pair[0], pair[1]), _mm256_unpacklo_ps(pair[2], pair[3])};
        const Vec high[2] = {_mm256_unpackhi_ps(pair[0], pair[1]), _mm256_unpackhi_ps(pair[2], pair[3])};
        Store(out, _mm256_shuffle_ps(low[0], low[1], 0x44));
        Store(out + to_stride, _mm256_shuffle_ps(low[0], low[1], 0xee));
        Store(out + 2 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
        Store(out + 3 * to_stride, _mm256_shuffle_ps(high[0], high[1], 0xee));
      } else {
        Store(out, _mm256_unpacklo_pd(pair[0], pair[1]));
        Store(out + to_stride, _mm256_unpackhi_pd(pair[0], pair[1]));
      }
    }
  }
};

// Brings the names above into a template on T.
#define USING_LANES                                                                              \
  using L = Lanes<T>;                                                                            \
  using Vec = typename L::Vec;                                                                   \
  [[maybe_unused]] static constexpr int kLanes = L::kLanes, kStrip = L::kStrip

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
