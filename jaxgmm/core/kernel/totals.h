// Adds the parts' statistics, always in the same order, and writes them out.
#pragma once

#include "expansion.h"

namespace jaxgmm {

template <typename T>
class Totals {
 public:
  Totals(const Mixture<T>& mixture, std::vector<Stats>& parts)
      : m_(mixture), parts_(parts), dims_(m_.dims), stride_(m_.stride) {}

  // End to end: log2-likelihood and weight, then any counts, first, second and products.
  void Write(const Workers& workers, T* out) {
    double likelihood = 0, weight = 0;
    for (const Stats& part : parts_) likelihood += part.log2_likelihood, weight += part.weight;
    out[0] = likelihood, out[1] = weight;
    if (!parts_[0].counts) return;
    T *const counts = out + 2, *const first = counts + m_.components,
             *const second = first + m_.components * dims_;
    T* const products = second + m_.components * dims_;
    const double work =
        8.0 * m_.components * dims_ * (parts_.size() + 1) * (m_.products_kind >= kEach ? m_.ProductRows() : 1);
    ParallelFor(workers, workers.For(work), m_.components, [&](int64_t k) {
      for (size_t part = 1; part < parts_.size(); ++part) AddToFirstPart(parts_[part], k);
      Stats& total = parts_[0];
      if (m_.products_kind == kEach && total.unrotated[k]) AddRotated(k);
      if (std::binary_search(m_.central.begin(), m_.central.end(), k)) AddExpanded(k, weight);
      counts[k] = total.counts[k];
      std::copy_n(total.first + k * stride_, dims_, first + k * dims_);
      std::copy_n(total.second + k * stride_, dims_, second + k * dims_);
      if (!HasProducts(k)) return;
      WriteProducts(total.products[k], products + k * m_.ProductRows() * dims_);
    });
  }

 private:
  void WriteProducts(const double* products, T* out) const {
    if (!products) std::fill_n(out, m_.ProductRows() * dims_, T(0));
    else if (m_.products_kind != kLowRank) Mirror(products, stride_, 1, dims_, out, dims_);
    else
      for (int64_t j = 0; j < m_.rank; ++j) std::copy_n(products + j * stride_, dims_, out + j * dims_);
  }

  bool HasProducts(int64_t k) const {
    return m_.products_kind >= kEach || (m_.products_kind == kShared && k == 0);
  }

  static void Merge(Buffer<double>& from, int64_t count, Buffer<double>& to) {
    if (!to) std::swap(from, to);
    else if (from) AddMultiple(1, from, count, to);
  }

  void AddToFirstPart(Stats& part, int64_t k) {
    Stats& total = parts_[0];
    total.counts[k] += part.counts[k];
    AddMultiple(1, part.first + k * stride_, dims_, total.first + k * stride_);
    AddMultiple(1, part.second + k * stride_, dims_, total.second + k * stride_);
    if (!HasProducts(k)) return;
    Merge(part.products[k], m_.ProductRows() * stride_, total.products[k]);
    Merge(part.unrotated[k], (dims_ + 1) * stride_, total.unrotated[k]);
  }

  // Moves what was summed about the middle to the component's mean.
  void AddExpanded(int64_t k, double weight) {
    Stats& total = parts_[0];
    double count = 0;
    std::vector<double> moments(2 * dims_);
    for (const Stats& part : parts_) {
      if (!part.expanded) continue;
      count += part.expanded_counts[k];
      AddMultiple(1, part.expanded + k * Expansion<T>::Width(dims_), 2 * dims_, moments.data());
    }
    if (count <= m_.negligible[k] * weight / m_.rows) return;  // a component that no row chose stays empty
    total.counts[k] += count;
    for (int64_t d = 0; d < dims_; ++d) {
      const double mean = double(m_.means[k * dims_ + d]) - m_.middle[d], first = moments[d] - count * mean;
      total.first[k * stride_ + d] += first;
      total.second[k * stride_ + d] += std::max(moments[dims_ + d] - mean * (moments[d] + first), 0.0);
    }
  }

  // Rotates what was summed in the data's coordinates to the component's axes, in double precision.
  void AddRotated(int64_t k) {
    Stats& total = parts_[0];
    const int64_t size = ProductsSize(dims_, stride_);
    const Buffer<double> axes(size, 0), whole(size, 0), half(size);
    Buffer<double> rotated(size, 0);
    PadRows(m_.axes + k * dims_ * dims_, dims_, dims_, stride_, +axes);
    Mirror(total.unrotated[k] + stride_, stride_, 1, dims_, +whole, stride_);
    Rotate<double>(whole, dims_, axes, m_.upper[k], dims_, stride_, half);
    AddProducts<double>(axes, half, dims_, dims_, stride_, rotated);
    for (int64_t d = 0; d < dims_; ++d) {
      total.second[k * stride_ + d] += rotated[d * stride_ + d];
      AddMultiple(total.unrotated[k][d], axes + d * stride_, dims_, total.first + k * stride_);
    }
    Merge(rotated, dims_ * stride_, total.products[k]);
  }

  const Mixture<T>& m_;
  std::vector<Stats>& parts_;
  const int64_t dims_, stride_;
};

}  // namespace jaxgmm
