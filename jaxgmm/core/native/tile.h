// The E-step of a mixture that is diagonal along shared axes, on a tile of rows that stays in cache.
// It works on differences from each mean, so nothing cancels, and it adds a row to a component's
// sums only where the responsibility matters.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "vectors.h"

namespace jaxgmm {

constexpr int kTileRows = 256;  // a row's position must fit a byte
constexpr int kStride = kTileRows + 16;  // not a power of two, which would crowd a few cache sets

// Component k's log2(weight * density) is offsets[k] - sum(precisions[k] * (y - means[k])^2), where
// y is (x - centre) @ axes, or x itself if there are no axes.
struct Problem {
  int64_t rows, dims, components;
  const float *x, *weights, *means, *precisions, *offsets, *negligible, *centre, *axes;
  int64_t width() const { return RoundUp(dims, kLanes); }
};

// Rows of `first`, `second` and `products` are Problem::width() long.
struct Sums {
  double log2_likelihood = 0, weight = 0;
  std::vector<double> counts, first, second, products;
};

class Tile {
 public:
  explicit Tile(const Problem& problem) : p_(problem), width_(problem.width()) {
    for (int64_t k = 0; k < p_.components; ++k)
      if (p_.offsets[k] != -INFINITY) live_.push_back(k);
    // A spare row in shares_ lets components be taken in pairs.
    const int64_t sizes[] = {kTileRows * width_, kTileRows * width_, width_ * kStride,
                             (p_.components + 1) * kStride, width_ * width_, width_, p_.components * width_};
    float** parts[] = {&rows_, &spare_, &columns_, &shares_, &axes_, &centre_, &means_};
    int64_t total = 16;
    for (int64_t size : sizes) total += size;
    memory_.reset(new float[total]);
    float* next = reinterpret_cast<float*>(RoundUp(reinterpret_cast<intptr_t>(memory_.get()), 64));
    for (int i = 0; i < 7; next += sizes[i++]) *parts[i] = next;
    Widen(p_.means, p_.components, means_);
    Widen(p_.centre, p_.axes ? 1 : 0, centre_);
    Widen(p_.axes, p_.axes ? p_.dims : 0, axes_);
  }

  // Takes in the tile that begins at row `begin`, and says whether there is anything to measure.
  AVX2 bool Read(int64_t begin) {
    int count = std::min<int64_t>(kTileRows, p_.rows - begin);
    while (count > 0 && p_.weights[begin + count - 1] == 0) --count;
    if (count == 0 || live_.empty()) return false;
    used_ = RoundUp(count, kStrip);
    std::copy_n(p_.weights + begin, count, weights_);
    std::fill(weights_ + count, weights_ + used_, 0.f);
    CopyRows(p_.x + begin * p_.dims, p_.axes ? spare_ : rows_);
    if (p_.axes)
      Multiply(spare_, width_, 1, used_, axes_, p_.dims, false, rows_);
    for (int row = 0; row < used_; row += kLanes)
      for (int64_t d = 0; d < width_; d += kLanes)
        Transpose8x8(rows_ + row * width_ + d, width_, columns_ + d * kStride + row, kStride);
    for (int row = 0; row < used_; row += kStrip) MeasureStrip(row);
    return true;
  }

  void WriteDensities(float* to, int64_t room) const {
    std::copy_n(densities_, std::min<int64_t>(used_, room), to);
  }

  AVX2 void AddSums(Sums& sums) {
    Vec likelihood = Splat(0), weight = Splat(0);
    for (int row = 0; row < used_; row += kLanes) {
      likelihood = Fma(Load(weights_ + row), Load(densities_ + row), likelihood);
      weight += Load(weights_ + row);
    }
    sums.log2_likelihood += SumOfLanes(likelihood);
    sums.weight += SumOfLanes(weight);
    if (sums.counts.empty()) return;
    for (size_t i = 0; i < live_.size(); ++i) AddComponent(live_[i], shares_ + i * kStride, sums);
    if (!sums.products.empty()) AddProducts(sums);
  }

 private:
  void Widen(const float* from, int64_t count, float* to) const {
    std::fill_n(to, count * width_, 0.f);
    for (int64_t i = 0; i < count; ++i) std::copy_n(from + i * p_.dims, p_.dims, to + i * width_);
  }

  // Rows without weight are never read: they may hold anything, or lie past the end.
  AVX2 void CopyRows(const float* x, float* to) const {
    const int64_t dims = p_.dims, width = width_;
    for (int64_t d = 0; d < width; d += kLanes) {
      const __m256i lanes = FirstLanes(dims - d);
      const Vec centre = p_.axes ? Load(centre_ + d) : Splat(0);
      for (int row = 0, used = used_; row < used; ++row)
        Store(to + row * width + d,
              weights_[row] == 0 ? Splat(0) : _mm256_maskload_ps(x + row * dims + d, lanes) - centre);
    }
  }

  // out[i] = sum over j < depth of a[i * i_step + j * j_step] * b[j], where b's and out's rows are width_
  // long. `count` is a multiple of 4. With `lower`, entries well above the diagonal are left unwritten.
  AVX2 void Multiply(const float* a, int64_t i_step, int64_t j_step, int64_t count, const float* b,
                     int64_t depth, bool lower, float* out) const {
    for (int64_t i = 0; i < count; i += 4) {
      const int64_t end = lower ? RoundUp(i + 4, kLanes) : width_;
      for (int64_t d = 0; d < end;) {
        const int64_t left = (end - d) / kLanes, vectors = left == 4 ? 2 : std::min<int64_t>(left, 3);
        const auto part = vectors == 3 ? MultiplyPart<3> : vectors == 2 ? MultiplyPart<2> : MultiplyPart<1>;
        part(a + i * i_step, i_step, j_step, b + d, depth, width_, out + i * width_ + d);
        d += vectors * kLanes;
      }
    }
  }

  template <int kVectors>
  AVX2 static void MultiplyPart(const float* a, int64_t i_step, int64_t j_step, const float* b, int64_t depth,
                                int64_t width, float* out) {
    Vec total[4][kVectors] = {};
    for (int64_t j = 0; j < depth; ++j)
      for (int i = 0; i < 4; ++i)
        for (int v = 0; v < kVectors; ++v)
          total[i][v] = Fma(Splat(a[i * i_step + j * j_step]), Load(b + j * width + v * kLanes), total[i][v]);
    for (int i = 0; i < 4; ++i)
      for (int v = 0; v < kVectors; ++v) Store(out + i * width + v * kLanes, total[i][v]);
  }

  // Leaves each row's log2-density, and responsibilities that still need multiplying by normalisers_.
  AVX2 void MeasureStrip(int row) {
    const int64_t dims = p_.dims, live = live_.size();
    float* const shares = shares_ + row;
    const float* const columns = columns_ + row;
    Vec top[4], total[4] = {};
    for (Vec& value : top) value = Splat(-FLT_MAX);
    for (int64_t i = 0; i < live; i += 2) {
      const int64_t pair[2] = {live_[i], live_[std::min(i + 1, live - 1)]};
      Vec distance[2][4] = {};
      for (int64_t d = 0; d < dims; ++d)
        for (int c = 0; c < 2; ++c) {
          const Vec mean = Splat(p_.means[pair[c] * dims + d]);
          const Vec precision = Splat(p_.precisions[pair[c] * dims + d]);
          for (int v = 0; v < 4; ++v) {
            const Vec gap = Load(columns + d * kStride + v * kLanes) - mean;
            distance[c][v] = Fma(gap * precision, gap, distance[c][v]);
          }
        }
      for (int c = 0; c < 2; ++c)
        for (int v = 0; v < 4; ++v) {
          const Vec logit = Splat(p_.offsets[pair[c]]) - distance[c][v];
          Store(shares + (i + c) * kStride + v * kLanes, logit);
          top[v] = _mm256_max_ps(top[v], logit);
        }
    }
    for (int64_t i = 0; i < live; ++i)
      for (int v = 0; v < 4; ++v) {
        float* const at = shares + i * kStride + v * kLanes;
        const Vec share = Exp2(Load(at) - top[v]);
        Store(at, share);
        total[v] += share;
      }
    for (int v = 0; v < 4; ++v) {
      const int at = row + v * kLanes;
      const Vec counted = _mm256_cmp_ps(Load(weights_ + at), Splat(0), _CMP_NEQ_UQ);
      Store(densities_ + at, _mm256_and_ps(counted, top[v] + Log2(total[v])));
      Store(normalisers_ + at, _mm256_and_ps(counted, Splat(1) / total[v]));
    }
  }

  AVX2 void AddComponent(int64_t k, float* shares, Sums& sums) {
    uint8_t members[kTileRows + kLanes];
    int count = 0;
    const Vec negligible = Splat(p_.negligible[k]);
    Vec total = Splat(0);
    for (int row = 0, used = used_; row < used; row += kLanes) {
      const Vec responsibility = Load(shares + row) * Load(normalisers_ + row);
      const Vec matters = _mm256_cmp_ps(responsibility, negligible, _CMP_NLE_UQ);
      const Vec share = _mm256_and_ps(matters, responsibility * Load(weights_ + row));
      Store(shares + row, share);
      total += share;
      const int mask = _mm256_movemask_ps(matters);
      const uint64_t positions = kSetBits[mask] + row * 0x0101010101010101ull;
      std::memcpy(members + count, &positions, sizeof positions);
      count += __builtin_popcount(mask);
    }
    if (count == 0) return;
    sums.counts[k] += SumOfLanes(total);
    constexpr decltype(&AddMoments<1>) kByVectors[] = {AddMoments<1>, AddMoments<2>, AddMoments<3>,
                                                       AddMoments<4>, AddMoments<5>};
    for (int64_t d = 0; d < width_;) {
      const int64_t left = (width_ - d) / kLanes, vectors = left <= 5 ? left : left == 6 ? 3 : 4;
      const int64_t at = k * width_ + d;
      kByVectors[vectors - 1](rows_ + d, width_, shares, members, count, means_ + at, &sums.first[at],
                              &sums.second[at]);
      d += vectors * kLanes;
    }
  }

  template <int kVectors>
  AVX2 static void AddMoments(const float* rows, int64_t width, const float* shares, const uint8_t* members,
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

  // The lower triangle of the weighted sum of y y^T.
  AVX2 void AddProducts(Sums& sums) {
    for (int row = 0; row < used_; ++row)
      for (int64_t at = row * width_; at < (row + 1) * width_; at += kLanes)
        Store(spare_ + at, Load(rows_ + at) * Splat(weights_[row]));
    products_.resize(width_ * width_);
    Multiply(spare_, 1, width_, RoundUp(p_.dims, 4), rows_, used_, true, products_.data());
    for (int64_t i = 0; i < p_.dims; ++i)
      for (int64_t d = 0; d <= i; d += kLanes)
        AddTo(&sums.products[i * width_ + d], Load(&products_[i * width_ + d]));
  }

  const Problem p_;
  const int64_t width_;
  int used_ = 0;
  std::vector<int64_t> live_;  // the components that have weight
  std::vector<float> products_;
  std::unique_ptr<float[]> memory_;
  float *rows_, *spare_, *columns_, *shares_, *axes_, *centre_, *means_;
  alignas(32) float weights_[kTileRows], densities_[kTileRows], normalisers_[kTileRows];
};

}  // namespace jaxgmm
