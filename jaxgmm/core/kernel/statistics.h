// The sufficient statistics of one part of the rows. They are about each component's own mean, so nothing
// cancels, and a row is added only to the components for which it is listed.
#pragma once

#include <numeric>

#include "rows.h"

namespace jaxgmm {

// Rows of `first`, `second` and the matrices are the mixture's `stride` apart. Products fill lower triangles.
struct Stats {
  double log2_likelihood = 0, weight = 0;
  Buffer<double> counts, first, second;
  // Made on first use. Shared products are about the centre, and each component's are about its mean.
  std::vector<Buffer<double>> products;
  // Moments that still have to be rotated to the component's axes: `first`, and then the products.
  std::vector<Buffer<double>> unrotated;
  // Moments that still have to be moved from the middle to the means, as in expansion.h.
  Buffer<double> expanded_counts, expanded;
};

// Adds the listed rows' weighted residuals from `mean`, and their squares. With kKeep, it also packs the
// residuals and the weighted residuals.
template <int kVectors, bool kKeep, typename T>
void AddMomentsPart(const T* rows, int64_t stride, const T* responsibilities, const Position* listed,
                    int64_t count, const T* mean, double* first, double* second, T* residuals,
                    T* weighted_residuals) {
  USING_LANES;
  constexpr int kChains = kVectors <= 2 ? 2 : 1;  // narrow rows need more additions in flight to hide latency
  Vec totals[kChains][kVectors], squares[kChains][kVectors], centre[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) centre[v] = L::Load(mean + v * kLanes);
  UNROLLED for (int c = 0; c < kChains; ++c)
    UNROLLED for (int v = 0; v < kVectors; ++v) totals[c][v] = squares[c][v] = Vec{};
  const auto add = [&](int64_t i, int c) __attribute__((always_inline)) {
    const T* const row = rows + listed[i] * stride;
    const Vec responsibility = L::Splat(responsibilities[listed[i]]);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      // Only a subtraction's second operand can come straight from memory, so unkept residuals are negated.
      const Vec x = L::Load(row + v * kLanes), residual = kKeep ? x - centre[v] : centre[v] - x,
                weighted = residual * responsibility;
      totals[c][v] = kKeep ? totals[c][v] + weighted : totals[c][v] - weighted;
      squares[c][v] = Fma(weighted, residual, squares[c][v]);
      if constexpr (kKeep) {
        L::Store(residuals + i * stride + v * kLanes, residual);
        L::Store(weighted_residuals + i * stride + v * kLanes, weighted);
      }
    }
  };
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains)
    UNROLLED for (int c = 0; c < kChains; ++c) add(i + c, c);
  if (kChains > 1 && i < count) add(i, 0);
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    L::AddTo(first + v * kLanes, kChains == 2 ? totals[0][v] + totals[kChains - 1][v] : totals[0][v]);
    L::AddTo(second + v * kLanes, kChains == 2 ? squares[0][v] + squares[kChains - 1][v] : squares[0][v]);
  }
}

template <typename T>
class Accumulator {
  USING_LANES;
  // Rotating a component's products once, at the end, costs less than rotating each row. But it multiplies
  // their rounding by the rows' squared residuals over the columns' conditional variances, which must
  // therefore be small.
  static constexpr double kMaxSquaredDistance = L::kSingle ? 256 : 8192;
  static constexpr int kMomentVectors = kRegisters == 16 ? 4 : 8;

 public:
  Accumulator(const Mixture<T>& mixture, bool moments, Stats& stats)
      : m_(mixture), stats_(stats), moments_(moments),
        packs_(m_.axes_kind == kEach || m_.products_kind != kNone),
        batch_(std::clamp<int64_t>(16384 / (m_.stride * sizeof(T)) / 16 * 16, 64, 256)),
        defers_(m_.products_kind == kEach && m_.rows >= 4 * m_.dims * m_.components) {
    if (!moments) return;
    stats.counts = Buffer<double>(m_.components, 0);
    for (auto* moment : {&stats.first, &stats.second}) *moment = Buffer<double>(m_.components * m_.stride, 0);
    if (!packs_) return;
    stats.products.resize(m_.components), stats.unrotated.resize(m_.components);
    // Products read a few numbers past the last row.
    for (auto* buffer : {&residuals_, &weighted_, &rotated_})
      *buffer = Buffer<T>(batch_ * std::max<int64_t>(m_.stride, kProductRows) + kProductRows, 0);
    zeros_ = Buffer<T>(m_.stride, 0), responsibilities_ = Buffer<T>(batch_);
    trial_ = Buffer<double>(2 * m_.stride);
    in_order_.resize(batch_);
    std::iota(in_order_.begin(), in_order_.end(), 0);
  }

  bool wants_moments() const { return moments_; }
  Stats& stats() const { return stats_; }

  // What does not depend on the component.
  void AddRows(const Rows<T>& rows, const T* log2_densities) {
    Vec likelihood{}, weight{};
    for (int64_t row = 0; row < rows.padded; row += kLanes) {
      likelihood = Fma(L::Load(rows.weights + row), L::Load(log2_densities + row), likelihood);
      weight += L::Load(rows.weights + row);
    }
    stats_.log2_likelihood += L::SumOfLanes(likelihood), stats_.weight += L::SumOfLanes(weight);
    for (int64_t row = 0; m_.products_kind == kShared && row < rows.count; row += batch_) {
      const int64_t count = std::min(batch_, rows.count - row);
      PackToTrial(rows.values + row * m_.stride, rows.weights + row, in_order_.data(), count, zeros_);
      AddPacked(count, Made(stats_.products[0]));
    }
  }

  // The listed rows' responsibilities include their weights, and `total` is their sum. A low-rank component's
  // `coordinates` have a row of length `step` for each factor.
  void AddComponent(int64_t k, const T* rows, const T* responsibilities, const Position* listed,
                    int64_t count, double total, const T* coordinates = nullptr, int64_t step = 0) {
    if (count == 0) return;
    stats_.counts[k] += total;
    const T* const mean = m_.padded_means + k * m_.stride;
    if (m_.axes_kind != kEach && m_.products_kind < kEach)
      return AddMoments<false>(rows, responsibilities, listed, count, mean, stats_.first + k * m_.stride,
                               stats_.second + k * m_.stride);
    const int64_t each = RoundUp(CeilDivide(count, CeilDivide(count, batch_)), kProductRows);
    for (int64_t i = 0; i < count; i += each) {
      if (m_.axes_kind == kEach)
        AddAlongOwnAxes(k, rows, responsibilities, listed + i, std::min(each, count - i));
      else AddAsTheyAre(k, rows, responsibilities, listed + i, std::min(each, count - i), mean);
      if (m_.rank) AddCrossProducts(k, coordinates, step, listed + i, std::min(each, count - i));
    }
  }

 private:
  template <bool kKeep>
  void AddMoments(const T* rows, const T* responsibilities, const Position* listed, int64_t count,
                  const T* mean, double* first, double* second) const {
    InGroups<kMomentVectors>(m_.width / kLanes, [&](auto vectors, int64_t at) {
      const int64_t d = at * kLanes;
      AddMomentsPart<vectors(), kKeep>(rows + d, m_.stride, responsibilities, listed, count, mean + d,
                                       first + d, second + d, kKeep ? residuals_ + d : nullptr,
                                       kKeep ? weighted_ + d : nullptr);
    });
  }

  // Packs the residuals, and leaves their first and second moments in trial_.
  void PackToTrial(const T* rows, const T* responsibilities, const Position* listed, int64_t count,
                   const T* mean) {
    std::fill_n(+trial_, 2 * m_.stride, 0);
    AddMoments<true>(rows, responsibilities, listed, count, mean, trial_, trial_ + m_.stride);
  }

  void AddPacked(int64_t count, double* products) const {
    AddProducts<T>(weighted_, residuals_, count, m_.dims, m_.stride, products);
  }

  void AddAsTheyAre(int64_t k, const T* rows, const T* responsibilities, const Position* listed,
                    int64_t count, const T* mean) {
    AddMoments<true>(rows, responsibilities, listed, count, mean, stats_.first + k * m_.stride,
                     stats_.second + k * m_.stride);
    if (m_.products_kind == kEach) AddPacked(count, Made(stats_.products[k]));
  }

  // Of the listed rows' coordinates with their weighted residuals, which have just been packed.
  void AddCrossProducts(int64_t k, const T* coordinates, int64_t step, const Position* listed, int64_t count) {
    const int64_t stride = m_.stride;
    double* const products = Made(stats_.products[k]);
    T* const packed = rotated_;
    for (int64_t first = 0; first < m_.rank; first += kProductRows) {
      for (int64_t j = 0; j < kProductRows; ++j)
        for (int64_t i = 0; i < count; ++i)
          packed[j * count + i] = first + j < m_.rank ? coordinates[(first + j) * step + listed[i]] : 0;
      InGroups<kProductVectors>(m_.width / kLanes, [&](auto vectors, int64_t at) {
        const int64_t d = at * kLanes;
        MultiplyBlock<vectors(), true>(packed, count, 1, weighted_ + d, stride, count,
                                       products + first * stride + d);
      });
    }
  }

  void AddAlongOwnAxes(int64_t k, const T* rows, const T* responsibilities, const Position* listed,
                       int64_t count) {
    const int64_t dims = m_.dims, stride = m_.stride;
    PackToTrial(rows, responsibilities, listed, count, m_.padded_means + k * stride);
    double total = 0, squared_distance = 0;
    for (int64_t i = 0; i < count; ++i) total += responsibilities_[i] = responsibilities[listed[i]];
    for (int64_t d = 0; d < dims; ++d)
      squared_distance += trial_[stride + d] * m_.column_precisions[k * dims + d];
    if (defers_ && squared_distance <= (kMaxSquaredDistance + dims) * total) {
      double* const unrotated = Made(stats_.unrotated[k], stride);
      for (int64_t d = 0; d < dims; ++d) unrotated[d] += trial_[d];
      return AddPacked(count, unrotated + stride);
    }
    Rotate<T>(residuals_, count, m_.padded_axes + k * dims * stride, m_.upper[k], dims, stride, rotated_);
    AddAsTheyAre(k, rotated_, responsibilities_, in_order_.data(), count, zeros_);
  }

  double* Made(Buffer<double>& matrix, int64_t extra = 0) const {
    if (!matrix) matrix = Buffer<double>(extra + ProductsSize(m_.ProductRows(), m_.stride), 0);
    return matrix;
  }

  const Mixture<T>& m_;
  Stats& stats_;
  const bool moments_, packs_;
  const int64_t batch_;  // rows that are packed at once
  const bool defers_;
  Buffer<T> residuals_, weighted_, rotated_, zeros_, responsibilities_;
  Buffer<double> trial_;
  std::vector<Position> in_order_;
};

}  // namespace jaxgmm
