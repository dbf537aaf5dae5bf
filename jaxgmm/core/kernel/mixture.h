// One model with its rows, and that model laid out for a pass. Threads share both.
#pragma once

#include <cmath>
#include <vector>

#include "products.h"
#include "request.h"

namespace jaxgmm {

// Component k's logit, log2(weight * density), is offsets[k] - sum(precisions[k] * y * y). By the axes, y is
// x - means[k], or (x - centre) @ axes - means[k], or (x - means[k]) @ axes[k]. A responsibility up to
// negligible[k], in proportion to the component's weight, may be dropped. Only kStats has `weights`.
// A low-rank component's logit is that of the first kind, and what factors.h adds to it.
template <typename T>
struct Problem {
  Job job;
  int64_t rows, dims, components, rank;
  Matrices axes_kind, products_kind;
  const T *x, *weights, *means, *precisions, *offsets, *negligible, *centre, *axes;
};

constexpr int kComponentsAtOnce = kRegisters / 8;
constexpr int kAxesAtOnce = 6;

// A component is *near* if the mixture's mean lies within about this squared Mahalanobis distance of it. The
// rounding of (x - middle) * scale - shift, which saves an operation, is then no more than the logit's own.
constexpr double kNear = 1024;
// It is *central* if no column adds more than this. Expanding its squares multiplies their rounding
// by as much, which the mean over many tiles takes away again.
template <typename T>
constexpr T kCentral = sizeof(T) == 4 ? 16 : 256;
constexpr int64_t kRowsToExpand = 4096;

template <typename T>
class Mixture : public Problem<T> {
  USING_LANES;

 public:
  using Problem<T>::dims;

  Mixture(const Problem<T>& p, const Workers& workers)
      : Problem<T>(p), width(RoundUp(dims, kLanes)), stride(StrideFor<T>(dims)),
        basis_stride(p.rank ? width + RoundUp(p.rank, kLanes) : 0), padded_means(p.components * stride) {
    for (int32_t k = 0; k < p.components; ++k)
      if (p.offsets[k] != -L::kInfinity) live.push_back(k);
    PadRows(p.means, p.components, dims, stride, +padded_means);
    if (p.axes_kind == kShared) PrepareSharedAxes();
    if (p.axes_kind == kEach) PrepareOwnAxes(workers);
    else PrepareDiagonals();
    if (p.axes_kind == kLowRank) PrepareBases(workers);
  }

  // The weighted mean over the components of value(k * dims + d), for each column d.
  template <typename Value>
  std::vector<double> MeanOverComponents(Value value) const {
    std::vector<double> mean(dims);
    double total = 0;
    for (int32_t k : live) total += this->negligible[k];
    for (int32_t k : live) {
      const double weight = this->negligible[k] / total;
      for (int64_t d = 0; d < dims; ++d) mean[d] += weight * value(k * dims + d);
    }
    return mean;
  }

  // The first panel of axes takes the remainder, where a triangle makes it cheapest.
  int FirstPanel() const { return (dims - 1) % kAxesAtOnce + 1; }

  // The rows of each matrix of products.
  int64_t ProductRows() const { return this->products_kind == kLowRank ? this->rank : dims; }

  const int64_t width, stride, basis_stride;
  std::vector<int32_t> live;                           // the components that have weight
  Buffer<T> padded_means, padded_centre, padded_axes;  // in rows `stride` apart

  // Without axes of their own. The terms are (scale, -shift) for each column of each component that is near,
  // and (precision, mean) for the others.
  std::vector<int32_t> near, far;
  std::vector<int32_t> central, outer;
  Buffer<T> middle, terms;

  // With them. A component's panels hold its axes, kAxesAtOnce at a time, each times the root of its
  // precision.
  Buffer<T> panels, column_precisions;
  std::vector<char> upper;  // fitted axes are upper triangular, which halves the work

  // With a low rank, `panels` holds the (D, R) top of each basis times `roots`, the roots of the precisions.
  // `basis_rows` holds its transpose: the top, and from `width` on the bottom.
  Buffer<T> roots, basis_rows;

 private:
  void PrepareBases(const Workers& workers) {
    const int64_t rank = this->rank, components = this->components;
    panels = Buffer<T>(components * dims * rank), roots = Buffer<T>(components * stride, 0);
    basis_rows = Buffer<T>(components * rank * basis_stride);
    ParallelFor(workers, workers.For(16.0 * live.size() * dims * rank), live.size(), [&](int64_t i) {
      const int64_t k = live[i];
      const T* const basis = this->axes + k * (dims + rank) * rank;
      for (int64_t d = 0; d < dims; ++d) {
        const T root = roots[k * stride + d] = std::sqrt(this->precisions[k * dims + d]);
        for (int64_t j = 0; j < rank; ++j) panels[(k * dims + d) * rank + j] = basis[d * rank + j] * root;
      }
      for (int64_t j = 0; j < rank; ++j) {
        T* const row = basis_rows + (k * rank + j) * basis_stride;
        std::fill(row + dims, row + basis_stride, T(0));
        for (int64_t d = 0; d < dims; ++d) row[d] = basis[d * rank + j];
        for (int64_t d = 0; d < rank; ++d) row[width + d] = basis[(dims + d) * rank + j];
      }
    });
  }

  void PrepareSharedAxes() {
    padded_centre = Buffer<T>(stride), padded_axes = Buffer<T>(dims * stride);
    PadRows(this->centre, 1, dims, stride, +padded_centre);
    PadRows(this->axes, dims, dims, stride, +padded_axes);
    upper = {IsUpper(this->axes, dims)};
  }

  void PrepareDiagonals() {
    middle = Buffer<T>(stride), terms = Buffer<T>(2 * this->components * dims);
    PadRows(MeanOverComponents([&](int64_t at) { return this->means[at]; }).data(), 1, dims, stride, +middle);
    const bool expands = this->rows >= kRowsToExpand && this->products_kind != kEach;
    for (int32_t k : live) {
      const T *const mean = this->means + k * dims, *const precisions = this->precisions + k * dims;
      T* const own = terms + 2 * k * dims;
      T squared_distance = 0, most = 0;
      for (int64_t d = 0; d < dims; ++d) {
        own[2 * d] = std::sqrt(precisions[d]);
        own[2 * d + 1] = (middle[d] - mean[d]) * own[2 * d];
        const T square = own[2 * d + 1] * own[2 * d + 1];
        squared_distance += square, most = std::max(most, square);
      }
      const bool is_near = !this->rank && squared_distance <= kNear + dims;
      (is_near ? near : far).push_back(k);
      (expands && is_near && most <= kCentral<T> ? central : outer).push_back(k);
      for (int64_t d = 0; d < dims && !is_near; ++d) own[2 * d] = precisions[d], own[2 * d + 1] = mean[d];
    }
  }

  void PrepareOwnAxes(const Workers& workers) {
    const bool accumulates = this->job == kStats;
    panels = Buffer<T>(this->components * dims * dims);
    padded_axes = Buffer<T>(accumulates * this->components * dims * stride);
    column_precisions = Buffer<T>(this->components * dims, 0);
    upper.resize(this->components);
    ParallelFor(workers, workers.For(16.0 * live.size() * dims * dims), live.size(), [&](int64_t i) {
      const int64_t k = live[i];
      upper[k] = IsUpper(this->axes + k * dims * dims, dims);
      if (accumulates)
        PadRows(this->axes + k * dims * dims, dims, dims, stride, padded_axes + k * dims * stride);
      PackPanels(k);
    });
  }

  void PackPanels(int64_t k) {
    const T* const axes = this->axes + k * dims * dims;
    T* next = panels + k * dims * dims;
    for (int64_t j = 0, count = FirstPanel(); j < dims; j += count, count = kAxesAtOnce) {
      T roots[kAxesAtOnce];
      for (int a = 0; a < count; ++a) roots[a] = std::sqrt(this->precisions[k * dims + j + a]);
      for (int64_t d = 0; d < (upper[k] ? j + count : dims); ++d) {
        T squares = 0;
        for (int a = 0; a < count; ++a, ++next)
          *next = axes[d * dims + j + a] * roots[a], squares += *next * *next;
        column_precisions[k * dims + d] += squares;
      }
    }
  }
};

}  // namespace jaxgmm
