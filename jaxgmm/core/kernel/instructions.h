// All that differs between instruction sets. The compiler's flags choose; the rest of the kernel is written
// with GCC's and Clang's vector extensions, for any width.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace jaxgmm {

#if defined(__AVX512F__) || defined(AS_WIDE_AS_AVX512)  // the second tests that layout on any processor
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 32;
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));

// - Fma(a, b, c) is a * b + c.
// - Max(a, b) is b where either is NaN.
// - Exceeds(a, b) has a bit for each lane, set unless a <= b.
// - AddPairProducts(total, a, b) adds the dot product of each lane of a and b, as two 16-bit integers.
// - HasPairProducts() says whether that may be called, and is quicker than two Fma.

#if defined(__AVX512F__)

inline Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles Fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
inline Floats Max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Doubles Max(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
inline uint64_t Exceeds(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ); }
inline uint64_t Exceeds(Doubles a, Doubles b) { return _mm512_cmp_pd_mask(a, b, _CMP_NLE_UQ); }
inline bool HasPairProducts() { return __builtin_cpu_supports("avx512vnni"); }
inline Ints AddPairProducts(Ints total, Ints a, Ints b) {
  // Not every AVX-512 has it, and a flag would let the compiler use it anywhere.
  asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}

#elif defined(__AVX2__) && !defined(AS_WIDE_AS_AVX512)

inline Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles Fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
inline Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Doubles Max(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
inline uint64_t Exceeds(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLE_UQ)); }
inline uint64_t Exceeds(Doubles a, Doubles b) { return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_NLE_UQ)); }
inline bool HasPairProducts() { return true; }
inline Ints AddPairProducts(Ints total, Ints a, Ints b) {
  return total + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

#else  // NEON needs no intrinsics: the compiler fuses the product

template <typename Vec>
Vec Fma(Vec a, Vec b, Vec c) {
  return a * b + c;
}
template <typename Vec>
Vec Max(Vec a, Vec b) {
  return a > b ? a : b;
}
template <typename Vec>
uint64_t Exceeds(Vec a, Vec b) {
  const auto exceeds = ~(a <= b);
  uint64_t bits = 0;
  for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; ++lane) bits |= exceeds[lane] & 1 << lane;
  return bits;
}
// Only so that the test of AVX-512's layout takes in the screen.
inline bool HasPairProducts() { return kVectorBytes == 64; }
inline Ints AddPairProducts(Ints total, Ints a, Ints b) {
  const auto low = [](Ints pairs) { return ((pairs & 0xffff) ^ 0x8000) - 0x8000; };
  return total + low(a) * low(b) + (a >> 16) * (b >> 16);
}

#endif

// Subnormal numbers are slow, and XLA's own code flushes them to zero too.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(Mode()) { SetMode(saved_ | kFlush); }
  ~FlushSubnormals() { SetMode(saved_); }

 private:
#ifdef __x86_64__
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Mode() { return _mm_getcsr(); }
  static void SetMode(uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void SetMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  const uint64_t saved_;
};

}  // namespace jaxgmm
