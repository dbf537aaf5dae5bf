// Where clusters overlap, most rows matter to most components, and listing them saves nothing. One matrix
// product of the responsibilities with (u, u * u), for u a row's difference from the mixture's middle, is
// then quicker. It serves the components that are central enough for the squares not to cancel.
#pragma once

#include "statistics.h"

namespace jaxgmm {

template <typename T>
class Expansion {
  USING_LANES;

 public:
  static int64_t Width(int64_t dims) { return RoundUp(2 * dims, kLanes); }

  Expansion(const Mixture<T>& mixture, int64_t room) : m_(mixture), room_(room), width_(Width(m_.dims)) {}

  // Whether it is quicker than listing, if this fraction of the central components' pairs matter.
  bool Pays(double fraction) const {
    const double product = (RoundUp(m_.components, kProductRows) + 6) * width_ / 2.0;
    return product < m_.central.size() * (4 + fraction * 1.5 * (m_.width + kLanes));
  }

  // Component k's responsibility for a row is powers[k * stride + row] * normalisers[row], times its weight.
  void Add(const Rows<T>& rows, const T* powers, int64_t stride, const T* normalisers, Stats& stats) {
    if (!features_) {
      features_ = Buffer<T>(room_ * width_ + 2 * kLanes, 0), factors_ = Buffer<T>(room_);
      stats.expanded = Buffer<double>(ProductsSize(m_.components, width_), 0);
      stats.expanded_counts = Buffer<double>(m_.components, 0);
    }
    for (int64_t row = 0; row < rows.padded; row += kLanes)
      L::Store(factors_ + row, L::Load(normalisers + row) * L::Load(rows.weights + row));
    MakeFeatures(rows);
    InGroups<kProductVectors>(width_ / kLanes, [&](auto vectors, int64_t first) {
      for (int64_t k = 0; k < m_.components; k += kProductRows)
        MultiplyBlock<vectors(), true>(powers + k * stride, stride, 1, features_ + first * kLanes, width_,
                                       rows.count, stats.expanded + k * width_ + first * kLanes);
    });
    for (int64_t k : m_.central) {
      Vec total[4] = {};
      for (int64_t row = 0; row < rows.padded; row += kStrip)
        UNROLLED for (int v = 0; v < 4; ++v)
          total[v] = Fma(L::Load(powers + k * stride + row + v * kLanes),
                         L::Load(factors_ + row + v * kLanes), total[v]);
      stats.expanded_counts[k] += L::SumOfLanes((total[0] + total[1]) + (total[2] + total[3]));
    }
  }

 private:
  // Each half spills its padding into what is written next.
  void MakeFeatures(const Rows<T>& rows) const {
    const int64_t dims = m_.dims, width = width_, stride = m_.stride;
    const T* const middle = m_.middle;
    for (int64_t row = 0, count = rows.count; row < count; ++row) {
      const T* const x = rows.values + row * stride;
      T* const to = features_ + row * width;
      const Vec factor = L::Splat(factors_[row]);
      for (int64_t d = 0; d < dims; d += kLanes)
        L::Store(to + d, (L::Load(x + d) - L::Load(middle + d)) * factor);
      for (int64_t d = 0; d < dims; d += kLanes) {
        const Vec u = L::Load(x + d) - L::Load(middle + d);
        L::Store(to + dims + d, u * factor * u);
      }
    }
  }

  const Mixture<T>& m_;
  const int64_t room_, width_;
  Buffer<T> features_, factors_;  // made on first use
};

}  // namespace jaxgmm
