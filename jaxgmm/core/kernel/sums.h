// The sums of one part of the rows. They are about each component's own mean, so nothing cancels, and a row
// is added only to the components for which it is listed.
#pragma once

#include <numeric>

#include "rows.h"

namespace jaxgmm {

// Rows of `first`, `second` and the matrices are the mixture's `stride` apart. Products fill lower triangles.
struct Sums {
  double log2_likelihood = 0, weight = 0;
  Buffer<double> counts, first, second;
  // Made on first use. Shared products are about the centre, and each component's are about its mean.
  std::vector<Buffer<double>> products;
  // Sums that still have to be turned to the component's axes: `first`, and then the products.
  std::vector<Buffer<double>> unrotated;
  // Sums that still have to be moved from the middle to the means, as in expansion.h.
  Buffer<double> expanded_counts, expanded;
};

// Adds the listed rows' weighted gaps from `mean`, and their squares; shares[row] is a row's weight. With
// kKeep, it also packs the gaps and the weighted gaps.
template <int kVectors, bool kKeep, typename T>
void AddMomentsPart(const T* rows, int64_t stride, const T* shares, const Position* listed, int64_t count,
                    const T* mean, double* first, double* second, T* gaps, T* weighted_gaps) {
  USING_LANES;
  constexpr int kChains = kVectors <= 2 ? 2 : 1;  // narrow rows need more sums in flight to hide latency
  Vec sums[kChains][kVectors], squares[kChains][kVectors], centre[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) centre[v] = L::Load(mean + v * kLanes);
  UNROLLED for (int c = 0; c < kChains; ++c)
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[c][v] = squares[c][v] = Vec{};
  const auto add = [&](int64_t i, int c) __attribute__((always_inline)) {
    const T* const row = rows + listed[i] * stride;
    const Vec share = L::Splat(shares[listed[i]]);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      // Only a subtraction's second operand can come straight from memory, so unkept gaps are negated.
      const Vec x = L::Load(row + v * kLanes), gap = kKeep ? x - centre[v] : centre[v] - x,
                weighted = gap * share;
      sums[c][v] = kKeep ? sums[c][v] + weighted : sums[c][v] - weighted;
      squares[c][v] = Fma(weighted, gap, squares[c][v]);
      if constexpr (kKeep) {
        L::Store(gaps + i * stride + v * kLanes, gap);
        L::Store(weighted_gaps + i * stride + v * kLanes, weighted);
      }
    }
  };
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains)
    UNROLLED for (int c = 0; c < kChains; ++c) add(i + c, c);
  if (kChains > 1 && i < count) add(i, 0);
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    L::AddTo(first + v * kLanes, kChains == 2 ? sums[0][v] + sums[kChains - 1][v] : sums[0][v]);
    L::AddTo(second + v * kLanes, kChains == 2 ? squares[0][v] + squares[kChains - 1][v] : squares[0][v]);
  }
}

template <typename T>
class Summer {
  USING_LANES;
  // Turning a component's products once, at the end, costs less than turning each row. But it multiplies
  // their rounding by the rows' squared gaps in units of the columns' conditional variances, so those must be
  // few.
  static constexpr double kMostReach = L::kSingle ? 256 : 8192;
  static constexpr int kMomentVectors = kRegisters == 16 ? 4 : 8;

 public:
  Summer(const Mixture<T>& mixture, bool moments, Sums& sums)
      : m_(mixture), sums_(sums), moments_(moments),
        packs_(m_.axes_kind == kEach || m_.products_kind != kNone),
        batch_(std::clamp<int64_t>(16384 / (m_.stride * sizeof(T)) / 16 * 16, 64, 256)),
        defers_(m_.products_kind == kEach && m_.rows >= 4 * m_.dims * m_.components) {
    if (!moments) return;
    sums.counts = Buffer<double>(m_.components, 0);
    for (auto* moment : {&sums.first, &sums.second}) *moment = Buffer<double>(m_.components * m_.stride, 0);
    if (!packs_) return;
    sums.products.resize(m_.components), sums.unrotated.resize(m_.components);
    // Products read a few numbers past the last row.
    for (auto* buffer : {&gaps_, &weighted_, &rotated_})
      *buffer = Buffer<T>(batch_ * m_.stride + kProductRows, 0);
    zeros_ = Buffer<T>(m_.stride, 0), shares_ = Buffer<T>(batch_), trial_ = Buffer<double>(2 * m_.stride);
    in_order_.resize(batch_);
    std::iota(in_order_.begin(), in_order_.end(), 0);
  }

  bool wants_moments() const { return moments_; }
  Sums& sums() const { return sums_; }

  // What does not depend on the component.
  void AddRows(const Rows<T>& rows, const T* log2_densities) {
    Vec likelihood{}, weight{};
    for (int64_t row = 0; row < rows.padded; row += kLanes) {
      likelihood = Fma(L::Load(rows.weights + row), L::Load(log2_densities + row), likelihood);
      weight += L::Load(rows.weights + row);
    }
    sums_.log2_likelihood += L::SumOfLanes(likelihood), sums_.weight += L::SumOfLanes(weight);
    for (int64_t row = 0; m_.products_kind == kShared && row < rows.count; row += batch_) {
      const int64_t count = std::min(batch_, rows.count - row);
      PackToTrial(rows.values + row * m_.stride, rows.weights + row, in_order_.data(), count, zeros_);
      AddPacked(count, Made(sums_.products[0]));
    }
  }

  // shares[row] is a listed row's weight times its responsibility, and `total` is their sum.
  void AddComponent(int64_t k, const T* rows, const T* shares, const Position* listed, int64_t count,
                    double total) {
    if (count == 0) return;
    sums_.counts[k] += total;
    const T* const mean = m_.wide_means + k * m_.stride;
    if (m_.axes_kind != kEach && m_.products_kind != kEach)
      return AddMoments<false>(rows, shares, listed, count, mean, sums_.first + k * m_.stride,
                               sums_.second + k * m_.stride);
    const int64_t each = RoundUp(CeilDivide(count, CeilDivide(count, batch_)), kProductRows);
    for (int64_t i = 0; i < count; i += each) {
      if (m_.axes_kind == kEach) AddAlongOwnAxes(k, rows, shares, listed + i, std::min(each, count - i));
      else AddAsTheyAre(k, rows, shares, listed + i, std::min(each, count - i), mean);
    }
  }

 private:
  template <bool kKeep>
  void AddMoments(const T* rows, const T* shares, const Position* listed, int64_t count, const T* mean,
                  double* first, double* second) const {
    InGroups<kMomentVectors>(m_.width / kLanes, [&](auto vectors, int64_t at) {
      const int64_t d = at * kLanes;
      AddMomentsPart<vectors(), kKeep>(rows + d, m_.stride, shares, listed, count, mean + d, first + d,
                                       second + d, kKeep ? gaps_ + d : nullptr,
                                       kKeep ? weighted_ + d : nullptr);
    });
  }

  // Packs the gaps, and leaves their first and second sums in trial_.
  void PackToTrial(const T* rows, const T* shares, const Position* listed, int64_t count, const T* mean) {
    std::fill_n(+trial_, 2 * m_.stride, 0);
    AddMoments<true>(rows, shares, listed, count, mean, trial_, trial_ + m_.stride);
  }

  void AddPacked(int64_t count, double* products) const {
    AddProducts<T>(weighted_, gaps_, count, m_.dims, m_.stride, products);
  }

  void AddAsTheyAre(int64_t k, const T* rows, const T* shares, const Position* listed, int64_t count,
                    const T* mean) {
    AddMoments<true>(rows, shares, listed, count, mean, sums_.first + k * m_.stride,
                     sums_.second + k * m_.stride);
    if (m_.products_kind == kEach) AddPacked(count, Made(sums_.products[k]));
  }

  void AddAlongOwnAxes(int64_t k, const T* rows, const T* shares, const Position* listed, int64_t count) {
    const int64_t dims = m_.dims, stride = m_.stride;
    PackToTrial(rows, shares, listed, count, m_.wide_means + k * stride);
    double total = 0, reach = 0;
    for (int64_t i = 0; i < count; ++i) total += shares_[i] = shares[listed[i]];
    for (int64_t d = 0; d < dims; ++d) reach += trial_[stride + d] * m_.column_precisions[k * dims + d];
    if (defers_ && reach <= (kMostReach + dims) * total) {
      double* const unrotated = Made(sums_.unrotated[k], stride);
      for (int64_t d = 0; d < dims; ++d) unrotated[d] += trial_[d];
      return AddPacked(count, unrotated + stride);
    }
    Rotate<T>(gaps_, count, m_.wide_axes + k * dims * stride, m_.upper[k], dims, stride, rotated_);
    AddAsTheyAre(k, rotated_, shares_, in_order_.data(), count, zeros_);
  }

  double* Made(Buffer<double>& matrix, int64_t extra = 0) const {
    if (!matrix) matrix = Buffer<double>(extra + ProductsSize(m_.dims, m_.stride), 0);
    return matrix;
  }

  const Mixture<T>& m_;
  Sums& sums_;
  const bool moments_, packs_;
  const int64_t batch_;  // rows that are packed at once
  const bool defers_;
  Buffer<T> gaps_, weighted_, rotated_, zeros_, shares_;
  Buffer<double> trial_;
  std::vector<Position> in_order_;
};

}  // namespace jaxgmm
