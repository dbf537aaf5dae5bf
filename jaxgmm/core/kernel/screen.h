// Finds which components can matter to which rows, at a fraction of the cost of their exact logits.
//
// With u a row's scaled difference from the mixture's middle, a logit is a constant plus the dot product of
// (u, u * u) with the component's coefficients. Both vectors are scaled to one length and rounded to 16-bit
// integers, so the product is off by no more than a known amount. A pair is left out only if its highest
// possible logit is negligible beside the lowest that the row's best component can have.
//
// Without it, a pass with 1,024 components of 60 columns takes 1.2 to 1.5 times as long.
#pragma once

#include "logits.h"
#include "rows.h"

namespace jaxgmm {

constexpr int kScreenStrip = 64;                                       // rows, with a bit each in a mask
constexpr int kScreenComponents = 4, kScreenVectors = kRegisters / 8;  // a block that stays in registers
constexpr double kScreenLength = 32000;
// Beyond this length the bounds might overflow. They are then NaN, which rules nothing out.
constexpr double kLongestScreened = 1e15;

template <typename T>
class Screen {
 public:
  struct Component {
    float length;    // of the coefficients, over kScreenLength
    float constant;  // raised by half of the margin
    float margin;    // which allows for float's rounding
    float cut;       // the logit, relative to the row's best, up to which a pair is negligible
  };

  static bool Serves(const Problem<T>& p) {
    const bool job = p.job == kStats || p.job == kDensities || p.job == kLabels;
    const int64_t fewest = p.job == kLabels && sizeof(T) == 8 ? 48 : 128;
    const bool large = p.rows >= 2048 && p.components >= fewest && p.dims >= 16 && p.dims <= 4096;
    return job && large && p.axes_kind <= kShared && HasPairProducts();
  }

  explicit Screen(const Mixture<T>& m)
      // Rounding moves each vector by at most half of the root of its 2 D entries.
      : error(std::ceil(kScreenLength * std::sqrt(2.0 * m.dims) * 1.1)), scales(m.dims),
        precisions(m.components * m.stride),
        coefficients(RoundUp(m.live.size(), kScreenComponents) * m.dims, 0) {
    PadRows(m.precisions, m.components, m.dims, m.stride, +precisions);
    const std::vector<double> variances =
        m.MeanOverComponents([&](int64_t at) { return 1 / m.precisions[at]; });
    for (int64_t d = 0; d < m.dims; ++d) scales[d] = 1 / std::sqrt(variances[d]);
    for (size_t i = 0; i < m.live.size(); ++i) Add(m, i);
    components.resize(RoundUp(m.live.size(), kScreenComponents), {0, -Lanes<float>::kInfinity, 0, 0});
  }

  const int32_t error;  // the most that a product of integers can be off by
  std::vector<T> scales;
  const Buffer<T> precisions;          // in rows that are the mixture's `stride` apart
  const Buffer<int32_t> coefficients;  // pairs, by (block of live components, column, component)
  std::vector<Component> components;

 private:
  void Add(const Mixture<T>& m, int64_t i) {
    const int64_t k = m.live[i], dims = m.dims;
    std::vector<double> linear(dims), quadratic(dims);
    double squares = 0, squared_distance = 0;
    for (int64_t d = 0; d < dims; ++d) {
      const double scale = scales[d], mean = (double(m.means[k * dims + d]) - m.middle[d]) * scale;
      quadratic[d] = -m.precisions[k * dims + d] / (scale * scale), linear[d] = -2 * quadratic[d] * mean;
      squares += linear[d] * linear[d] + quadratic[d] * quadratic[d];
      squared_distance += linear[d] * mean / 2;
    }
    const double length = std::sqrt(squares), size = std::abs(m.offsets[k]) + squared_distance,
                 margin = 0x1p-18 * size + 0.01;
    const bool usable = length > 0 && length < kLongestScreened && size < kLongestScreened;
    const float cut = m.job == kLabels ? 0 : std::log2(m.negligible[k]);
    components.push_back({float(length / kScreenLength),
                          usable ? float(m.offsets[k] - squared_distance + margin / 2) : NAN, float(margin),
                          cut});
    int32_t* const own = coefficients + (i - i % kScreenComponents) * dims + i % kScreenComponents;
    const auto rounded = [factor = kScreenLength / length](double value) {
      return int32_t(std::rint(value * factor));
    };
    for (int64_t d = 0; d < dims && usable; ++d)
      own[d * kScreenComponents] = rounded(quadratic[d]) * 65536 + (rounded(linear[d]) & 0xffff);
  }
};

// One thread's use of a screen.
template <typename T>
class Screener {
  using F = Lanes<float>;
  static constexpr int kLanes = F::kLanes;

 public:
  Screener(const Mixture<T>& mixture, const Screen<T>& screen)
      : m_(mixture), screen_(screen), width_(RoundUp(m_.dims, kLanes)), scaled_(kScreenStrip * width_, 0),
        features_(kScreenStrip * width_), highest_(screen.components.size() * kScreenStrip) {}

  // Writes to masks[i * step] a bit for each row of the strip that may matter to live component i. Returns
  // how many bits are set.
  int64_t Mark(const Rows<T>& rows, int64_t row, uint64_t* masks, int64_t step) {
    MakeFeatures(rows.values + row * m_.stride);
    Prefetcher ahead(rows.Address(row + kScreenStrip), rows.Address(row + 2 * kScreenStrip),
                     screen_.components.size() / kScreenComponents);
    std::fill_n(lowest_best_, kScreenStrip, -F::kInfinity);
    for (size_t i = 0; i < screen_.components.size(); i += kScreenComponents) {
      ahead.Advance();
      for (int first = 0; first < kScreenStrip; first += kScreenVectors * kLanes) Bound(i, first);
    }
    uint64_t counted = 0;
    for (int i = 0; i < kScreenStrip; ++i) counted |= uint64_t(rows.weights[row + i] != 0) << i;
    int64_t marked = 0;
    for (int64_t i = 0, live = m_.live.size(); i < live; ++i) {
      const Floats cut = F::Splat(screen_.components[i].cut);
      uint64_t mask = 0;
      UNROLLED for (int v = 0; v < kScreenStrip; v += kLanes)
        mask |= Exceeds(F::Load(highest_ + i * kScreenStrip + v) - F::Load(lowest_best_ + v), cut) << v;
      marked += __builtin_popcountll(masks[i * step] = mask & counted);
    }
    return marked;
  }

 private:
  void MakeFeatures(const T* rows) {
    const T *const middle = m_.middle, *const scales = screen_.scales.data();
    for (int64_t row = 0, dims = m_.dims; row < kScreenStrip; ++row) {
      float* __restrict const to = scaled_ + row * width_;
      for (int64_t d = 0; d < dims; ++d) to[d] = (rows[row * m_.stride + d] - middle[d]) * scales[d];
    }
    F::ToColumns<kScreenStrip>(scaled_, width_, width_, features_);
    for (int v = 0; v < kScreenStrip; v += kLanes) {
      float *const begin = features_ + v, *const end = begin + m_.dims * kScreenStrip;
      Floats squares = F::Splat(1e-6f);  // a row may lie at the very middle
      for (const float* at = begin; at < end; at += kScreenStrip) {
        const Floats square = F::Load(at) * F::Load(at);
        squares += Fma(square, square, square);
      }
      for (int lane = 0; lane < kLanes; ++lane)
        lengths_[v + lane] = squares[lane] < kLongestScreened * kLongestScreened
                                 ? std::sqrt(squares[lane]) / float(kScreenLength)
                                 : NAN;
      const Floats factor = 1 / F::Load(lengths_ + v), rounder = F::Splat(F::kRounder);
      for (float* at = begin; at < end; at += kScreenStrip) {
        const Floats u = F::Load(at);
        const Ints linear = Ints(Fma(u, factor, rounder)), quadratic = Ints(Fma(u * u, factor, rounder));
        F::Store(at, Floats((quadratic & 0x7fff) << 16 | (linear & 0xffff)));
      }
    }
  }

  // For a block of components from i, and of rows from `first`.
  void Bound(int64_t i, int first) {
    Ints products[kScreenComponents][kScreenVectors];
    UNROLLED for (int c = 0; c < kScreenComponents; ++c)
      UNROLLED for (int v = 0; v < kScreenVectors; ++v) products[c][v] = Ints{} + screen_.error;
    const float* features = features_ + first;
    const int32_t *pairs = screen_.coefficients + i * m_.dims, *const end =
                                                                   pairs + kScreenComponents * m_.dims;
    do {
      UNROLLED for (int c = 0; c < kScreenComponents; ++c)
        UNROLLED for (int v = 0; v < kScreenVectors; ++v)
          products[c][v] =
              AddPairProducts(products[c][v], Ints(F::Load(features + v * kLanes)), Ints{} + pairs[c]);
      features += kScreenStrip;
    } while ((pairs += kScreenComponents) < end);
    const auto* const own = &screen_.components[i];
    float* const highest = highest_ + i * kScreenStrip + first;
    UNROLLED for (int v = 0; v < kScreenVectors; ++v) {
      const Floats length = F::Load(lengths_ + first + v * kLanes);
      const Floats error_range = length * (-2.f * screen_.error);
      Floats best = F::Load(lowest_best_ + first + v * kLanes);
      UNROLLED for (int c = 0; c < kScreenComponents; ++c) {
        const Floats product = __builtin_convertvector(products[c][v], Floats) * length;
        const Floats upper = Fma(product, F::Splat(own[c].length), F::Splat(own[c].constant));
        F::Store(highest + c * kScreenStrip + v * kLanes, upper);
        best = Max(Fma(error_range, F::Splat(own[c].length), upper - own[c].margin), best);
      }
      F::Store(lowest_best_ + first + v * kLanes, best);
    }
  }

  const Mixture<T>& m_;
  const Screen<T>& screen_;
  const int64_t width_;
  const Buffer<float> scaled_, features_, highest_;  // features_ holds pairs of integers
  alignas(kLineBytes) float lengths_[kScreenStrip], lowest_best_[kScreenStrip];
};

}  // namespace jaxgmm
