// Small matrix products and moment sums on rows that are padded to whole vectors.
#pragma once

#include "vectors.h"

namespace jaxgmm {

template <typename T, int kVectors>
AVX2 void MultiplyPart(const T* a, int64_t i_step, int64_t j_step, const T* b, int64_t depth,
                       int64_t width, T* out) {
  USING_LANES;
  Vec total[4][kVectors] = {};
  for (int64_t j = 0; j < depth; ++j)
    for (int i = 0; i < 4; ++i)
      for (int v = 0; v < kVectors; ++v)
        total[i][v] = L::Fma(L::Splat(a[i * i_step + j * j_step]), L::Load(b + j * width + v * kLanes), total[i][v]);
  for (int i = 0; i < 4; ++i)
    for (int v = 0; v < kVectors; ++v) L::Store(out + i * width + v * kLanes, total[i][v]);
}

// out[i] = the sum over j < depth of a[i * i_step + j * j_step] * b[j], for i below `count` rounded up to 4.
// Rows of b and out are `width` long. With `lower`, entries well above the diagonal are left unwritten.
template <typename T>
AVX2 void Multiply(const T* a, int64_t i_step, int64_t j_step, int64_t count, const T* b,
                          int64_t depth, int64_t width, bool lower, T* out) {
  USING_LANES;
  for (int64_t i = 0; i < count; i += 4) {
    const int64_t end = lower ? RoundUp(i + 4, kLanes) : width;
    for (int64_t d = 0; d < end;) {
      const int64_t left = (end - d) / kLanes, vectors = left == 4 ? 2 : std::min<int64_t>(left, 3);
      const auto part = vectors == 3 ? MultiplyPart<T, 3> : vectors == 2 ? MultiplyPart<T, 2> : MultiplyPart<T, 1>;
      part(a + i * i_step, i_step, j_step, b + d, depth, width, out + i * width + d);
      d += vectors * kLanes;
    }
  }
}

template <typename T, int kVectors>
AVX2 void AddMomentsPart(const T* rows, int64_t width, const T* shares, const uint8_t* members,
                         int count, const T* mean, double* first, double* second) {
  USING_LANES;
  constexpr int kChains = kVectors <= 2 ? 2 : 1;  // narrow rows need more sums in flight to hide latency
  Vec gaps[kChains][kVectors] = {}, squares[kChains][kVectors] = {};
  for (int i = 0; i < count; i += kChains)
    for (int c = 0; c < kChains; ++c) {
      const bool real = i + c < count;
      const int64_t row = members[real ? i + c : i];
      const Vec share = L::Splat(real ? shares[row] : T(0));
      for (int v = 0; v < kVectors; ++v) {
        const Vec gap = L::Load(rows + row * width + v * kLanes) - L::Load(mean + v * kLanes);
        const Vec weighted = gap * share;
        gaps[c][v] += weighted;
        squares[c][v] = L::Fma(weighted, gap, squares[c][v]);
      }
    }
  for (int v = 0; v < kVectors; ++v) {
    L::AddTo(first + v * kLanes, kChains == 2 ? gaps[0][v] + gaps[kChains - 1][v] : gaps[0][v]);
    L::AddTo(second + v * kLanes, kChains == 2 ? squares[0][v] + squares[kChains - 1][v] : squares[0][v]);
  }
}

// Adds the weighted gaps of the rows in `members` from `mean`, and their squares.
template <typename T>
AVX2 void AddMoments(const T* rows, int64_t width, const T* shares, const uint8_t* members,
                            int count, const T* mean, double* first, double* second) {
  USING_LANES;
  constexpr decltype(&AddMomentsPart<T, 1>) kParts[] = {AddMomentsPart<T, 1>, AddMomentsPart<T, 2>, AddMomentsPart<T, 3>,
                                                     AddMomentsPart<T, 4>, AddMomentsPart<T, 5>};
  for (int64_t d = 0; d < width;) {
    const int64_t left = (width - d) / kLanes, vectors = left <= 5 ? left : left == 6 ? 3 : 4;
    kParts[vectors - 1](rows + d, width, shares, members, count, mean + d, first + d, second + d);
    d += vectors * kLanes;
  }
}

}  // namespace jaxgmm
