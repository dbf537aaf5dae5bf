// Small matrix products and moment sums on rows that are padded to whole vectors.
#pragma once

#include "vectors.h"

namespace jaxgmm {

template <int kVectors>
AVX2 void MultiplyPart(const float* a, int64_t i_step, int64_t j_step, const float* b, int64_t depth,
                       int64_t width, float* out) {
  Vec total[4][kVectors] = {};
  for (int64_t j = 0; j < depth; ++j)
    for (int i = 0; i < 4; ++i)
      for (int v = 0; v < kVectors; ++v)
        total[i][v] = Fma(Splat(a[i * i_step + j * j_step]), Load(b + j * width + v * kLanes), total[i][v]);
  for (int i = 0; i < 4; ++i)
    for (int v = 0; v < kVectors; ++v) Store(out + i * width + v * kLanes, total[i][v]);
}

// out[i] = the sum over j < depth of a[i * i_step + j * j_step] * b[j], for i below `count` rounded up to 4.
// Rows of b and out are `width` long. With `lower`, entries well above the diagonal are left unwritten.
AVX2 inline void Multiply(const float* a, int64_t i_step, int64_t j_step, int64_t count, const float* b,
                          int64_t depth, int64_t width, bool lower, float* out) {
  for (int64_t i = 0; i < count; i += 4) {
    const int64_t end = lower ? RoundUp(i + 4, kLanes) : width;
    for (int64_t d = 0; d < end;) {
      const int64_t left = (end - d) / kLanes, vectors = left == 4 ? 2 : std::min<int64_t>(left, 3);
      const auto part = vectors == 3 ? MultiplyPart<3> : vectors == 2 ? MultiplyPart<2> : MultiplyPart<1>;
      part(a + i * i_step, i_step, j_step, b + d, depth, width, out + i * width + d);
      d += vectors * kLanes;
    }
  }
}

template <int kVectors>
AVX2 void AddMomentsPart(const float* rows, int64_t width, const float* shares, const uint8_t* members,
                         int count, const float* mean, double* first, double* second) {
  constexpr int kChains = kVectors <= 2 ? 2 : 1;  // narrow rows need more sums in flight to hide latency
  Vec gaps[kChains][kVectors] = {}, squares[kChains][kVectors] = {};
  for (int i = 0; i < count; i += kChains)
    for (int c = 0; c < kChains; ++c) {
      const bool real = i + c < count;
      const int64_t row = members[real ? i + c : i];
      const Vec share = Splat(real ? shares[row] : 0.f);
      for (int v = 0; v < kVectors; ++v) {
        const Vec gap = Load(rows + row * width + v * kLanes) - Load(mean + v * kLanes);
        const Vec weighted = gap * share;
        gaps[c][v] += weighted;
        squares[c][v] = Fma(weighted, gap, squares[c][v]);
      }
    }
  for (int v = 0; v < kVectors; ++v) {
    AddTo(first + v * kLanes, kChains == 2 ? gaps[0][v] + gaps[kChains - 1][v] : gaps[0][v]);
    AddTo(second + v * kLanes, kChains == 2 ? squares[0][v] + squares[kChains - 1][v] : squares[0][v]);
  }
}

// Adds the weighted gaps of the rows in `members` from `mean`, and their squares.
AVX2 inline void AddMoments(const float* rows, int64_t width, const float* shares, const uint8_t* members,
                            int count, const float* mean, double* first, double* second) {
  constexpr decltype(&AddMomentsPart<1>) kParts[] = {AddMomentsPart<1>, AddMomentsPart<2>, AddMomentsPart<3>,
                                                     AddMomentsPart<4>, AddMomentsPart<5>};
  for (int64_t d = 0; d < width;) {
    const int64_t left = (width - d) / kLanes, vectors = left <= 5 ? left : left == 6 ? 3 : 4;
    kParts[vectors - 1](rows + d, width, shares, members, count, mean + d, first + d, second + d);
    d += vectors * kLanes;
  }
}

}  // namespace jaxgmm
