// What a low-rank component's factors add to the logit of its noise alone, as in core/factors.py.
//
// By Woodbury's identity that is the squared length of the row's coordinates in the component's basis. Where
// the sum cancels, and the pair can matter, the logit is taken again from the noise that the factors leave.
#pragma once

#include "logits.h"
#include "rows.h"

namespace jaxgmm {

template <typename T>
class Factors {
  USING_LANES;
  // Of the noise's squared distance: the most that rounding takes from the sum, as a random walk over columns.
  static T Error(int64_t dims) { return std::numeric_limits<T>::epsilon() * (8 + std::sqrt(T(dims))); }
  static constexpr T kLittleCancellation = 8;      // the noise's squared distance, over the whole one
  static constexpr T kHopeless = L::kMantissa + 24;  // a logit this far below the row's best changes nothing

 public:
  // The coordinates, like the logits, have a row of length `stride` for each factor of each component.
  Factors(const Mixture<T>& mixture, int64_t stride)
      : coordinates(mixture.components * mixture.rank * stride), m_(mixture), stride_(stride),
        noise_distances_(m_.rank ? m_.components * kStrip : 0),
        packed_(m_.rank ? kProductRows * m_.rank : 0, 0), explained_(kProductRows * m_.basis_stride) {}

  // For the strip of `rows` from `row`, whose `columns` have given the noise's logits.
  void AddToLogits(const Rows<T>& rows, int64_t row, const T* columns, T* logits) {
    Vec best[4];
    UNROLLED for (int v = 0; v < 4; ++v) best[v] = L::Splat(-L::kMost);
    for (int64_t k : m_.live) {
      T* const own = logits + k * stride_ + row;
      T* const distances = noise_distances_ + k * kStrip;
      UNROLLED for (int v = 0; v < kStrip; v += kLanes)
        L::Store(distances + v, m_.offsets[k] - L::Load(own + v));
      for (int first = 0; first < kStrip; first += kFullVectors * kLanes)
        InGroups<kAxesAtOnce>(m_.rank, [&](auto count, int64_t j) {
          Project<count()>(k, j, columns + first, Coordinates(k, j) + row + first, own + first);
        });
      UNROLLED for (int v = 0; v < 4; ++v)
        best[v] = Max(L::Load(own + v * kLanes) - Error(m_.dims) * L::Load(distances + v * kLanes), best[v]);
    }
    for (int64_t k : m_.live) RefineWhereNeeded(k, rows, row, best, logits + k * stride_);
  }

  T* Coordinates(int64_t k, int64_t j = 0) const { return coordinates + (k * m_.rank + j) * stride_; }

  const Buffer<T> coordinates;

 private:
  // Along kCount of the basis's columns from j, for kFullVectors vectors of rows.
  template <int kCount>
  void Project(int64_t k, int64_t j, const T* columns, T* to, T* logits) const {
    const int64_t dims = m_.dims, rank = m_.rank;
    const T *const mean = m_.means + k * dims, *panel = m_.panels + k * dims * rank + j;
    Vec t[kCount][kFullVectors];
    UNROLLED for (int a = 0; a < kCount; ++a)
      UNROLLED for (int v = 0; v < kFullVectors; ++v) t[a][v] = Vec{};
    int64_t d = 0;
    do {
      Vec residuals[kFullVectors];
      UNROLLED for (int v = 0; v < kFullVectors; ++v)
        residuals[v] = L::Load(columns + d * kStrip + v * kLanes) - L::Splat(mean[d]);
      UNROLLED for (int a = 0; a < kCount; ++a)
        UNROLLED for (int v = 0; v < kFullVectors; ++v)
          t[a][v] = Fma(residuals[v], L::Splat(panel[a]), t[a][v]);
      panel += rank;
    } while (++d < dims);
    UNROLLED for (int v = 0; v < kFullVectors; ++v) {
      Vec squares{};
      UNROLLED for (int a = 0; a < kCount; ++a)
        L::Store(to + a * stride_ + v * kLanes, t[a][v]), squares = Fma(t[a][v], t[a][v], squares);
      L::Store(logits + v * kLanes, L::Load(logits + v * kLanes) + squares);
    }
  }

  void RefineWhereNeeded(int64_t k, const Rows<T>& rows, int64_t row, const Vec* best, T* logits) {
    uint64_t needed = 0;
    UNROLLED for (int v = 0; v < 4; ++v) {
      const Vec noise = L::Load(noise_distances_ + k * kStrip + v * kLanes);
      const Vec highest = L::Load(logits + row + v * kLanes) + Error(m_.dims) * noise;
      const uint64_t cancels = Exceeds(noise, kLittleCancellation * (m_.offsets[k] - highest + 1));
      const uint64_t matters = m_.job == kLogJoint ? ~uint64_t(0) : Exceeds(highest, best[v] - kHopeless);
      needed |= (cancels & matters) << v * kLanes;
    }
    Position listed[kStrip + 8];
    const int64_t count = ListSetBits<kStrip>(needed, row, listed) - listed;
    for (int64_t i = 0; i < count; i += kProductRows)
      Refine(k, rows, listed + i, std::min<int64_t>(kProductRows, count - i), logits);
  }

  void Refine(int64_t k, const Rows<T>& rows, const Position* listed, int64_t count, T* logits) {
    const int64_t rank = m_.rank, stride = m_.basis_stride;
    for (int64_t i = 0; i < count; ++i)
      for (int64_t j = 0; j < rank; ++j) packed_[i * rank + j] = Coordinates(k, j)[listed[i]];
    InGroups<kProductVectors>(stride / kLanes, [&](auto vectors, int64_t first) {
      const int64_t d = first * kLanes;
      MultiplyBlock<vectors(), false>(+packed_, rank, 1, m_.basis_rows + k * rank * stride + d, stride, rank,
                                      explained_ + d);
    });
    const T *const mean = m_.padded_means + k * m_.stride, *const roots = m_.roots + k * m_.stride;
    for (int64_t i = 0; i < count; ++i) {
      const T *const x = rows.values + listed[i] * m_.stride, *const explained = explained_ + i * stride;
      Vec distance{};
      for (int64_t d = 0; d < m_.width; d += kLanes) {
        const Vec noise = (L::Load(x + d) - L::Load(mean + d)) * L::Load(roots + d) - L::Load(explained + d);
        distance = Fma(noise, noise, distance);
      }
      for (int64_t d = m_.width; d < stride; d += kLanes)  // the factors themselves
        distance = Fma(L::Load(explained + d), L::Load(explained + d), distance);
      logits[listed[i]] = m_.offsets[k] - L::SumOfLanes(distance);
    }
  }

  const Mixture<T>& m_;
  const int64_t stride_;
  const Buffer<T> noise_distances_, packed_, explained_;
};

}  // namespace jaxgmm
