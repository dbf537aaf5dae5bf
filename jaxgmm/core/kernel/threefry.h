// Threefry-2x32 with 20 rounds (Salmon and others, 2011), the generator behind jax.random.
#pragma once

#include <cstdint>

namespace jaxgmm {
namespace {

template <int... kBits>
inline void Rounds(uint32_t& left, uint32_t& right) {
  ((left += right, right = (right << kBits | right >> (32 - kBits)) ^ left), ...);
}

// Writes two words for each of `count` counters. The compiler vectorises the loop.
inline void ThreefryWords(uint32_t a, uint32_t b, uint64_t first, int64_t count, uint32_t* out) {
  const uint32_t c = a ^ b ^ 0x1BD11BDA;
  for (int64_t i = 0; i < count; ++i) {
    uint32_t left = uint32_t((first + i) >> 32) + a, right = uint32_t(first + i) + b;
    Rounds<13, 15, 26, 6>(left, right), left += b, right += c + 1;
    Rounds<17, 29, 16, 24>(left, right), left += c, right += a + 2;
    Rounds<13, 15, 26, 6>(left, right), left += a, right += b + 3;
    Rounds<17, 29, 16, 24>(left, right), left += b, right += c + 4;
    Rounds<13, 15, 26, 6>(left, right), left += c, right += a + 5;
    out[2 * i] = left, out[2 * i + 1] = right;
  }
}

}  // namespace
}  // namespace jaxgmm
