// The E-step on a tile of rows that stays in cache. It works on differences from each mean, so nothing
// cancels, and it adds a row to a component's sums only where the responsibility matters.
#pragma once

#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "products.h"

namespace jaxgmm {

constexpr int kTileRows = 256;           // a row's position must fit a byte
constexpr int kStride = kTileRows + 16;  // not a power of two, which would crowd a few cache sets
constexpr int kAxesAtOnce = 3;

// How many (D, D) matrices a model's axes, or its sums of products, consist of.
enum Matrices : int32_t { kNone = 0, kShared = 1, kEach = 2 };

// How far to take each row's logits.
enum Depth { kLogits, kLikeliest, kExponentials };

// Component k's log2(weight * density) is offsets[k] - sum(precisions[k] * y * y). By the axes, y is
// x - means[k], or (x - centre) @ axes - means[k], or (x - means[k]) @ axes[k].
template <typename T>
struct Problem {
  int64_t rows, dims, components;
  Matrices axes_kind, products_kind;
  const T *x, *weights, *means, *precisions, *offsets, *negligible, *centre, *axes;
  int64_t width() const { return RoundUp(dims, Lanes<T>::kLanes); }
};

// Rows of `first`, `second` and `products` are Problem::width() long. Products fill lower triangles: shared
// ones are about the centre, and each component's are about its mean.
struct Sums {
  double log2_likelihood = 0, weight = 0;
  std::vector<double> counts, first, second, products;
};

template <typename T>
class Tile {
  USING_LANES;

 public:
  explicit Tile(const Problem<T>& problem) : p_(problem), width_(problem.width()) {
    for (int64_t k = 0; k < p_.components; ++k)
      if (p_.offsets[k] != -L::kInfinity) live_.push_back(k);
    Allocate();
    Widen(p_.means, p_.components, means_);
    Widen(p_.centre, 1, centre_);
    if (p_.axes_kind == kShared) Widen(p_.axes, p_.dims, axes_);
    if (p_.axes_kind == kEach) FindDepths();
  }

  // Takes in the tile that begins at row `begin`, and says whether there is anything to measure.
  AVX2 bool Read(int64_t begin, Depth depth = kExponentials) {
    int count = std::min<int64_t>(kTileRows, p_.rows - begin);
    while (count > 0 && p_.weights[begin + count - 1] == 0) --count;
    if (count == 0 || live_.empty()) return false;
    used_ = RoundUp(count, kStrip);
    std::copy_n(p_.weights + begin, count, weights_);
    std::fill(weights_ + count, weights_ + used_, T(0));
    CopyRows(p_.x + begin * p_.dims, p_.axes_kind == kShared ? spare_ : rows_);
    if (p_.axes_kind == kShared) Multiply(spare_, width_, 1, used_, axes_, p_.dims, width_, false, rows_);
    for (int row = 0; row < used_; row += kLanes)
      for (int64_t d = 0; d < width_; d += kLanes)
        L::Transpose(rows_ + row * width_ + d, width_, columns_ + d * kStride + row, kStride);
    for (size_t i = 0; i < live_.size() && p_.axes_kind == kEach; ++i)
      for (int row = 0; row < used_; row += kStrip) FullLogits(i, row);
    for (int row = 0; row < used_; row += kStrip) {
      if (p_.axes_kind != kEach) DiagonalLogits(row);
      if (depth == kLikeliest) Label(row);
      if (depth == kExponentials) Exponentiate(row);
    }
    return true;
  }

  // Rows of responsibilities, into zeros. They are NaN for a row that has no finite density.
  void WriteShares(T* to, int64_t room) const {
    for (int64_t row = 0; row < std::min<int64_t>(used_, room); ++row) {
      const T normaliser = normalisers_[row] + 0 * densities_[row];
      for (size_t i = 0; i < live_.size(); ++i)
        to[row * p_.components + live_[i]] = shares_[i * kStride + row] * normaliser;
    }
  }

  // Rows of log2(weight * density). Those of components without weight are left as they were.
  void WriteLogits(T* to, int64_t room) const {
    for (int64_t row = 0; row < std::min<int64_t>(used_, room); ++row)
      for (size_t i = 0; i < live_.size(); ++i) to[row * p_.components + live_[i]] = shares_[i * kStride + row];
  }

  // Or the labels, if only those were asked for.
  void WriteDensities(T* to, int64_t room) const {
    std::copy_n(densities_, std::min<int64_t>(used_, room), to);
  }

  AVX2 void AddSums(Sums& sums) {
    Vec likelihood = L::Splat(0), weight = L::Splat(0);
    for (int row = 0; row < used_; row += kLanes) {
      likelihood = L::Fma(L::Load(weights_ + row), L::Load(densities_ + row), likelihood);
      weight += L::Load(weights_ + row);
    }
    sums.log2_likelihood += L::SumOfLanes(likelihood);
    sums.weight += L::SumOfLanes(weight);
    if (sums.counts.empty()) return;
    for (size_t i = 0; i < live_.size(); ++i) AddComponent(live_[i], shares_ + i * kStride, sums);
    if (p_.products_kind == kShared) AddProducts(rows_, weights_, used_, sums.products.data());
  }

 private:
  void Allocate() {
    const int64_t tile = kTileRows * width_, square = width_ * width_;
    const bool matrices = p_.axes_kind != kNone || p_.products_kind != kNone;
    const std::pair<T**, int64_t> parts[] = {
        {&rows_, tile}, {&spare_, tile}, {&gaps_, tile}, {&columns_, width_ * kStride},
        {&shares_, (p_.components + 1) * kStride},  // a spare row lets components be taken in pairs
        {&centre_, width_}, {&means_, p_.components * width_}, {&axes_, matrices * square},
        {&products_, matrices * square}};
    int64_t total = 16;
    for (const auto& [part, size] : parts) total += size;
    memory_.reset(new T[total]);
    T* next = reinterpret_cast<T*>(RoundUp(reinterpret_cast<intptr_t>(memory_.get()), 64));
    for (const auto& [part, size] : parts) *part = next, next += size;
  }

  void Widen(const T* from, int64_t count, T* to) const {
    std::fill_n(to, count * width_, T(0));
    for (int64_t i = 0; i < count; ++i) std::copy_n(from + i * p_.dims, p_.dims, to + i * width_);
  }

  // Fitted axes are upper triangular, which halves the work; any others simply have their full depth.
  void FindDepths() {
    const int64_t dims = p_.dims;
    depths_.resize(p_.components * dims);
    for (int64_t k : live_)
      for (int64_t d = 0; d < dims; ++d)
        for (int64_t j = 0; j < dims; ++j)
          if (p_.axes[(k * dims + d) * dims + j] != 0) depths_[k * dims + j - j % kAxesAtOnce] = d + 1;
  }

  // Rows without weight are never read: they may hold anything, or lie past the end.
  AVX2 void CopyRows(const T* x, T* to) const {
    const int64_t dims = p_.dims, width = width_;
    for (int64_t d = 0; d < width; d += kLanes) {
      const Vec centre = p_.axes_kind == kShared ? L::Load(centre_ + d) : L::Splat(0);
      for (int row = 0, used = used_; row < used; ++row)
        L::Store(to + row * width + d,
              weights_[row] == 0 ? L::Splat(0) : L::LoadFirst(x + row * dims + d, dims - d) - centre);
    }
  }

  AVX2 void DiagonalLogits(int row) {
    const int64_t dims = p_.dims, live = live_.size();
    T* const shares = shares_ + row;
    const T *const columns = columns_ + row, *const means = p_.means, *const precisions = p_.precisions;
    for (int64_t i = 0; i < live; i += 2) {
      const int64_t pair[2] = {live_[i], live_[std::min(i + 1, live - 1)]};
      Vec distance[2][4] = {};
      for (int64_t d = 0; d < dims; ++d)
        for (int c = 0; c < 2; ++c) {
          const Vec mean = L::Splat(means[pair[c] * dims + d]), precision = L::Splat(precisions[pair[c] * dims + d]);
          for (int v = 0; v < 4; ++v) {
            const Vec gap = L::Load(columns + d * kStride + v * kLanes) - mean;
            distance[c][v] = L::Fma(gap * precision, gap, distance[c][v]);
          }
        }
      for (int c = 0; c < 2; ++c)
        for (int v = 0; v < 4; ++v)
          L::Store(shares + (i + c) * kStride + v * kLanes, L::Splat(p_.offsets[pair[c]]) - distance[c][v]);
    }
  }

  AVX2 void FullLogits(int64_t i, int row) {
    const int64_t dims = p_.dims, k = live_[i];
    T *const gaps = gaps_, *const logits = shares_ + i * kStride + row;
    const T *const axes = p_.axes + k * dims * dims, *const precisions = p_.precisions + k * dims;
    const T *const columns = columns_ + row, *const mean = p_.means + k * dims;
    for (int64_t d = 0; d < dims; ++d)
      for (int v = 0; v < kStrip; v += kLanes)
        L::Store(gaps + d * kStrip + v, L::Load(columns + d * kStride + v) - L::Splat(mean[d]));
    for (int v = 0; v < kStrip; v += kLanes) L::Store(logits + v, L::Splat(p_.offsets[k]));
    for (int64_t j = 0; j < dims; j += kAxesAtOnce) {
      Vec y[kAxesAtOnce][4] = {};
      const int64_t second = j + 1 < dims, third = j + 2 < dims ? 2 : 0;  // past the end, repeat an axis
      const T* entries = axes + j;
      const T* const end = gaps + depths_[k * dims + j] * kStrip;
      for (const T* gap = gaps; gap < end; gap += kStrip, entries += dims) {
        const Vec factors[kAxesAtOnce] = {L::Splat(entries[0]), L::Splat(entries[second]), L::Splat(entries[third])};
        for (int v = 0; v < 4; ++v)
          for (int a = 0; a < kAxesAtOnce; ++a) y[a][v] = L::Fma(L::Load(gap + v * kLanes), factors[a], y[a][v]);
      }
      for (int v = 0; v < 4; ++v) {
        Vec logit = L::Load(logits + v * kLanes);
        for (int a = 0; a < kAxesAtOnce; ++a)
          logit = L::Fma(y[a][v] * L::Splat(j + a < dims ? -precisions[j + a] : T(0)), y[a][v], logit);
        L::Store(logits + v * kLanes, logit);
      }
    }
  }

  // Leaves each row's likeliest component in place of its density: -1 if none gives it a finite one.
  AVX2 void Label(int row) {
    for (int at = row; at < row + kStrip; at += kLanes) {
      Vec top = L::Splat(-L::kMost), label = L::Splat(-1);
      for (size_t i = 0; i < live_.size(); ++i) {
        const Vec logit = L::Load(shares_ + i * kStride + at);
        label = logit > top ? L::Splat(live_[i]) : label;
        top = L::Max(logit, top);
      }
      L::Store(densities_ + at, label);
    }
  }

  // Leaves each row's log2-density, and responsibilities that still need multiplying by normalisers_.
  AVX2 void Exponentiate(int row) {
    T *const begin = shares_ + row, *const end = begin + live_.size() * kStride;
    Vec top[4], total[4] = {};
    for (Vec& value : top) value = L::Splat(-L::kMost);
    for (const T* logits = begin; logits < end; logits += kStride)
      for (int v = 0; v < 4; ++v) top[v] = L::Max(top[v], L::Load(logits + v * kLanes));
    for (T* logits = begin; logits < end; logits += kStride)
      for (int v = 0; v < 4; ++v) {
        const Vec share = L::Exp2(L::Load(logits + v * kLanes) - top[v]);
        L::Store(logits + v * kLanes, share);
        total[v] += share;
      }
    for (int v = 0; v < 4; ++v) {
      const int at = row + v * kLanes;
      const auto counted = L::Load(weights_ + at) != 0;
      const Vec density = top[v] == -L::kMost ? L::Splat(-L::kInfinity) : top[v] + L::Log2(total[v]);
      L::Store(densities_ + at, L::Keep(counted, density));
      L::Store(normalisers_ + at, L::Keep(counted, L::Splat(1) / total[v]));
    }
  }

  AVX2 void AddComponent(int64_t k, T* shares, Sums& sums) {
    uint8_t members[kTileRows + 8];
    int count = 0;
    const Vec negligible = L::Splat(p_.negligible[k]);
    Vec total = L::Splat(0);
    for (int row = 0, used = used_; row < used; row += kLanes) {
      const Vec responsibility = L::Load(shares + row) * L::Load(normalisers_ + row);
      const auto matters = ~(responsibility <= negligible);
      const Vec share = L::Keep(matters, responsibility * L::Load(weights_ + row));
      L::Store(shares + row, share);
      total += share;
      const int mask = L::Signs(matters);
      const uint64_t positions = kSetBits[mask] + row * 0x0101010101010101ull;
      std::memcpy(members + count, &positions, sizeof positions);
      count += __builtin_popcount(mask);
    }
    if (count == 0) return;
    sums.counts[k] += L::SumOfLanes(total);
    const int64_t at = k * width_;
    if (p_.axes_kind != kEach && p_.products_kind != kEach)
      return AddMoments(rows_, width_, shares, members, count, means_ + at, &sums.first[at], &sums.second[at]);
    GatherGaps(k, members, count, shares);
    std::fill_n(spare_, width_, T(0));
    AddMoments(gaps_, width_, shares, members, count, spare_, &sums.first[at], &sums.second[at]);
    if (p_.products_kind == kEach) AddProducts(gaps_, shares, count, &sums.products[at * p_.dims]);
  }

  // Packs the members' y into gaps_, and their shares and positions to match.
  AVX2 void GatherGaps(int64_t k, uint8_t* members, int count, T* shares) {
    T* const gaps = p_.axes_kind == kEach ? spare_ : gaps_;
    const int64_t width = width_;
    for (int i = 0; i < count; ++i) {
      for (int64_t d = 0; d < width; d += kLanes)
        L::Store(gaps + i * width + d, L::Load(rows_ + members[i] * width + d) - L::Load(means_ + k * width + d));
      shares[i] = shares[members[i]];
      members[i] = i;
    }
    if (p_.axes_kind != kEach) return;
    std::fill(gaps + count * width, gaps + RoundUp(count, 4) * width, T(0));
    Widen(p_.axes + k * p_.dims * p_.dims, p_.dims, axes_);
    Multiply(gaps, width, 1, count, axes_, p_.dims, width, false, gaps_);
  }

  // Adds the lower triangle of the weighted sum of the rows' outer products.
  AVX2 void AddProducts(const T* rows, const T* weights, int count, double* totals) {
    const int64_t width = width_;
    T* const weighted = spare_;
    for (int row = 0; row < count; ++row)
      for (int64_t at = row * width; at < (row + 1) * width; at += kLanes)
        L::Store(weighted + at, L::Load(rows + at) * L::Splat(weights[row]));
    Multiply(weighted, 1, width, p_.dims, rows, count, width, true, products_);
    for (int64_t i = 0; i < p_.dims; ++i)
      for (int64_t d = 0; d <= i; d += kLanes) L::AddTo(totals + i * width + d, L::Load(products_ + i * width + d));
  }

  const Problem<T> p_;
  const int64_t width_;
  int used_ = 0;
  std::vector<int64_t> live_;  // the components that have weight
  std::vector<int32_t> depths_;
  std::unique_ptr<T[]> memory_;
  T *rows_, *spare_, *gaps_, *columns_, *shares_, *centre_, *means_, *axes_, *products_;
  alignas(32) T weights_[kTileRows], densities_[kTileRows], normalisers_[kTileRows];
};

}  // namespace jaxgmm
