// The E-step on a tile of rows that stays in cache, for every pair of a row and a component.
#pragma once

#include "expansion.h"
#include "factors.h"

namespace jaxgmm {

constexpr double kLn2 = 0.6931471805599453;

// From a row's highest logit and the sum of its logits' powers of 2 relative to that, to its log2-density and
// the factor that makes those powers responsibilities. Both are zero for a row without weight.
template <typename T, typename Vec>
INLINE void Normalise(Vec top, Vec total, const T* weights, T* densities, T* normalisers) {
  using L = Lanes<T>;
  const typename L::Bits counted = L::Load(weights) != 0;
  L::Store(densities, L::Keep(counted, top == -L::kMost ? L::Splat(-L::kInfinity) : top + L::Log2(total)));
  L::Store(normalisers, L::Keep(counted, 1 / total));
}

template <typename T>
class DenseTile {
  USING_LANES;
  static constexpr int kPadding = std::max(kLanes, kProductRows);  // of the components

 public:
  // The rows that a tile holds.
  static int64_t Room(const Problem<T>& p) {
    if (p.axes_kind == kEach) return RoundUp(std::clamp<int64_t>(8 * p.dims, 256, 2048), kStrip);
    if (p.job != kStats) return kStrip;
    // A low rank's products are large, and added to once a tile. But the tile's coordinates must fit the cache.
    return p.rank ? RoundUp(std::clamp<int64_t>((1 << 17) / (p.components * p.rank), 1, 512), kStrip) : 128;
  }

  explicit DenseTile(const Mixture<T>& mixture)
      : m_(mixture), room_(std::min(Room(m_), RoundUp(m_.rows, kStrip))),
        stride_(room_ > kStrip ? room_ + kLineBytes / sizeof(T) : room_), rows_(m_, room_),
        columns_((m_.axes_kind == kEach ? room_ : kStrip) * m_.width),
        residuals_(m_.axes_kind == kEach ? kStrip * m_.dims : 0),
        responsibilities_(RoundUp(m_.components, kPadding) * stride_), densities_(room_), normalisers_(room_),
        listed_(room_ + 8), expansion_(m_, room_), factors_(m_, stride_) {
    // Components without weight are never evaluated, nor is the padding.
    for (int64_t k = 0; k < RoundUp(m_.components, kPadding); ++k)
      if (k >= m_.components || m_.offsets[k] == -L::kInfinity)
        std::fill_n(responsibilities_ + k * stride_, stride_, m_.job == kLogJoint ? -L::kInfinity : 0);
  }

  // Adds the rows from `begin` to `end` to the statistics, or writes each one's answer in its place in `out`.
  void Take(int64_t begin, int64_t end, Accumulator<T>& accumulator, T* out) {
    for (; begin < end; begin += room_) {
      if (!rows_.Open(begin, std::min(room_, end - begin))) continue;
      ComputeLogits();
      if (m_.job == kStats) Accumulate(accumulator);
      else if (m_.job == kResponsibilities || m_.job == kLogJoint)
        WriteComponents(out + begin * m_.components);
      else WriteRows(out + begin);
    }
  }

 private:
  void ComputeLogits() {
    const bool own_axes = m_.axes_kind == kEach;
    if (own_axes) LogitsAlongOwnAxes();
    for (int64_t row = 0; row < rows_.padded; row += kStrip) {
      if (!own_axes) StripLogits(row);
      if (m_.job == kLabels) Label(row);
      else if (m_.job != kLogJoint) Exponentiate(row);
    }
  }

  void ReadColumns(int64_t row, T* columns) {
    rows_.ReadStrip(row);
    L::ToColumns(rows_.values + row * m_.stride, m_.stride, m_.width, columns);
  }

  void StripLogits(int64_t row) {
    ReadColumns(row, columns_);
    Prefetcher ahead(rows_.Address(row + kStrip), rows_.Address(row + 2 * kStrip),
                     CeilDivide(m_.live.size(), kComponentsAtOnce));
    DiagonalLogits<false, T>(m_, columns_, responsibilities_ + row, stride_, ahead);
    if (m_.rank) factors_.AddToLogits(rows_, row, columns_, responsibilities_);
    if (m_.near.empty()) return;
    for (int64_t d = 0; d < m_.dims; ++d) {
      const Vec middle = L::Splat(m_.middle[d]);
      T* const column = columns_ + d * kStrip;
      UNROLLED for (int v = 0; v < kStrip; v += kLanes) L::Store(column + v, L::Load(column + v) - middle);
    }
    DiagonalLogits<true, T>(m_, columns_, responsibilities_ + row, stride_, ahead);
  }

  // A component at a time, so that its axes stay in cache.
  void LogitsAlongOwnAxes() {
    for (int64_t row = 0; row < rows_.padded; row += kStrip) ReadColumns(row, columns_ + row * m_.width);
    for (int64_t k : m_.live)
      (m_.upper[k] ? FullLogits<true, T> : FullLogits<false, T>)(m_, k, columns_, rows_.padded, residuals_,
                                                                 responsibilities_ + k * stride_);
  }

  // Leaves each row's likeliest component in place of its density: -1 if none gives it a finite one.
  void Label(int64_t row) {
    Vec top[4], label[4];
    UNROLLED for (int v = 0; v < 4; ++v) top[v] = L::Splat(-L::kMost), label[v] = L::Splat(-1);
    for (int64_t k : m_.live)
      UNROLLED for (int v = 0; v < 4; ++v) {
        const Vec logit = L::Load(responsibilities_ + k * stride_ + row + v * kLanes);
        label[v] = logit > top[v] ? L::Splat(k) : label[v];
        top[v] = Max(logit, top[v]);
      }
    UNROLLED for (int v = 0; v < 4; ++v) L::Store(densities_ + row + v * kLanes, label[v]);
  }

  // Leaves each row's log2-density, and responsibilities that still need multiplying by normalisers_.
  void Exponentiate(int64_t row) {
    T* const strip = responsibilities_ + row;
    const int64_t stride = stride_;
    Vec top[4], total[4];
    UNROLLED for (int v = 0; v < 4; ++v) top[v] = L::Splat(-L::kMost), total[v] = Vec{};
    for (int64_t k : m_.live)
      UNROLLED for (int v = 0; v < 4; ++v) top[v] = Max(top[v], L::Load(strip + k * stride + v * kLanes));
    for (int64_t k : m_.live) {
      Vec powers[4];
      UNROLLED for (int v = 0; v < 4; ++v) powers[v] = L::Load(strip + k * stride + v * kLanes) - top[v];
      L::template Exp2<4>(powers);
      UNROLLED for (int v = 0; v < 4; ++v)
        L::Store(strip + k * stride + v * kLanes, powers[v]), total[v] += powers[v];
    }
    UNROLLED for (int v = 0; v < 4; ++v) {
      const int64_t at = row + v * kLanes;
      Normalise<T>(top[v], total[v], rows_.weights + at, densities_ + at, normalisers_ + at);
    }
  }

  void WriteRows(T* to) const {
    const T factor = m_.job == kLabels ? 1 : kLn2;
    for (int64_t row = 0; row < rows_.count; ++row) to[row] = densities_[row] * factor;
  }

  // Rows of responsibilities, which are NaN for a row that has no finite density; or of log(weight *
  // density).
  void WriteComponents(T* to) const {
    const int64_t components = m_.components, count = rows_.count;
    for (int64_t row = 0; row < count; row += kLanes) {
      const Vec factor =
          m_.job == kResponsibilities ? L::Load(normalisers_ + row) + 0 * L::Load(densities_ + row)
                                      : L::Splat(kLn2);
      // Backwards: the last square spills into the next rows' first entries, which are written after it.
      for (int64_t k = RoundUp(components, kLanes) - kLanes; k >= 0; k -= kLanes) {
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i)
          square[i] = L::Load(responsibilities_ + (k + i) * stride_ + row) * factor;
        L::Transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          const int64_t at = (row + i) * components + k;
          if (at + kLanes <= count * components) L::Store(to + at, square[i]);
          else if (row + i < count) L::StoreFirst(to + at, square[i], components - k);
        }
      }
    }
  }

  // Of the central components' pairs, judging by the first vector of rows.
  double FractionThatMatters() const {
    int64_t pairs = 0;
    for (int64_t k : m_.central)
      pairs += __builtin_popcountll(Exceeds(L::Load(responsibilities_ + k * stride_) * L::Load(normalisers_),
                                            L::Splat(m_.negligible[k])));
    return double(pairs) / (m_.central.size() * kLanes);
  }

  void Accumulate(Accumulator<T>& accumulator) {
    accumulator.AddRows(rows_, densities_);
    if (!accumulator.wants_moments()) return;
    const T *const normalisers = normalisers_, *const weights = rows_.weights;
    const int64_t padded = rows_.padded;
    const bool expands = !m_.central.empty() && expansion_.Pays(FractionThatMatters());
    if (expands) expansion_.Add(rows_, responsibilities_, stride_, normalisers, accumulator.stats());
    for (int64_t k : expands ? m_.outer : m_.live) {
      T* const responsibilities = responsibilities_ + k * stride_;
      const Vec negligible = L::Splat(m_.negligible[k]);
      Vec total[4] = {};
      Position* end = listed_;
      for (int64_t row = 0; row < padded; row += kStrip) {
        uint64_t matter = 0;
        UNROLLED for (int v = 0; v < 4; ++v) {
          const int64_t at = row + v * kLanes;
          const Vec responsibility = L::Load(responsibilities + at) * L::Load(normalisers + at);
          const Vec weighted =
              L::Keep(~(responsibility <= negligible), responsibility * L::Load(weights + at));
          matter |= Exceeds(responsibility, negligible) << v * kLanes;
          L::Store(responsibilities + at, weighted);
          total[v] += weighted;
        }
        end = ListSetBits<kStrip>(matter, row, end);
      }
      const T sum = L::SumOfLanes((total[0] + total[1]) + (total[2] + total[3]));
      accumulator.AddComponent(k, rows_.values, responsibilities, listed_, end - listed_, sum,
                               factors_.Coordinates(k), stride_);
    }
  }

  const Mixture<T>& m_;
  const int64_t room_, stride_;
  Rows<T> rows_;
  const Buffer<T> columns_, residuals_;
  const Buffer<T> responsibilities_;  // a row for each component, which holds its logits at first
  const Buffer<T> densities_, normalisers_;
  const Buffer<Position> listed_;
  Expansion<T> expansion_;
  Factors<T> factors_;
};

}  // namespace jaxgmm
