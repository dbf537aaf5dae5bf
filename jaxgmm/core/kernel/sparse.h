// The E-step on a tile of rows, evaluating only the pairs of a row and a component that pass the screen.
#pragma once

#include "dense.h"
#include "screen.h"

namespace jaxgmm {

template <typename T>
class SparseTile {
  USING_LANES;
  // If more of the pairs than this pass, evaluating them all is quicker. It is then done for a few tiles.
  static constexpr double kMostPassing = L::kSingle ? 0.12 : 0.42;
  static constexpr int kTilesToRest = 8;
  static constexpr int kSpare =
      4 * kLanes + kListedAtOnce;  // entries that whole vectors reach past a list's end

 public:
  // The rows that a tile holds: many, so that each component has several, but still in the second cache.
  static int64_t Room(const Problem<T>& p) {
    return RoundUp(std::clamp<int64_t>((160 << 10) / (p.dims * sizeof(T)), 128, 1024), kScreenStrip);
  }

  SparseTile(const Mixture<T>& mixture, const Screen<T>& screen)
      : m_(mixture), screen_(screen), screener_(m_, screen), room_(Room(m_)), strips_(room_ / kScreenStrip),
        live_(m_.live.size()), rows_(m_, room_), masks_(live_ * strips_), ends_(live_ + 1, 0),
        listed_(MostPairs(room_) + kSpare), values_(MostPairs(room_) + kSpare), tops_(room_), totals_(room_),
        densities_(room_), normalisers_(room_), responsibilities_(room_) {}

  // As DenseTile's, for one tile; or it does nothing and returns false.
  bool Take(int64_t begin, int64_t end, Accumulator<T>& accumulator, T* out) {
    if (!rows_.Open(begin, end - begin, kScreenStrip)) return true;
    if (resting_ == 0 && !Mark()) resting_ = 1 + kTilesToRest;
    if (resting_ > 0) {
      --resting_;
      return false;
    }
    ComputeLogits();
    if (m_.job != kLabels) Exponentiate();
    if (m_.job == kStats) Accumulate(accumulator);
    else if (m_.job == kLabels) WriteLabels(out + begin);
    else
      std::transform(+densities_, densities_ + rows_.count, out + begin,
                     [](T log2) { return log2 * T(kLn2); });
    return true;
  }

 private:
  // With some room for chance in the first strips.
  int64_t MostPairs(int64_t rows) const { return (kMostPassing * rows + 8) * live_; }

  bool Mark() {
    int64_t pairs = 0;
    for (int64_t row = 0; row < rows_.padded; row += kScreenStrip) {
      for (int64_t part = 0; part < kScreenStrip; part += kStrip) rows_.ReadStrip(row + part);
      pairs += screener_.Mark(rows_, row, masks_ + row / kScreenStrip, strips_);
      if (pairs > MostPairs(row + kScreenStrip)) return false;
    }
    return true;
  }

  // Lists each component's rows, with their logits in values_, and finds each row's highest.
  void ComputeLogits() {
    T* const tops = tops_;
    std::fill_n(tops, rows_.padded, -L::kMost);
    for (int64_t i = 0; i < live_; ++i) {
      const int64_t k = m_.live[i], first = ends_[i];
      Position *const listed = listed_ + first, *end = listed;
      for (int64_t strip = 0; strip < rows_.padded / kScreenStrip; ++strip)
        end = ListSetBits<kScreenStrip>(masks_[i * strips_ + strip], strip * kScreenStrip, end);
      std::fill_n(end, kSpare, 0);
      const int64_t count = end - listed;
      T* const logits = values_ + first;
      ListedLogits<T>(rows_.values, m_.stride, m_.width, listed, count, m_.padded_means + k * m_.stride,
                      screen_.precisions + k * m_.stride, m_.offsets[k], logits);
      for (int64_t j = 0; j < count; ++j)
        tops[listed[j]] = tops[listed[j]] > logits[j] ? tops[listed[j]] : logits[j];
      ends_[i + 1] = first + count;
    }
  }

  // The first component that reaches a row's highest logit; -1 if that is not finite.
  void WriteLabels(T* labels) const {
    std::fill_n(labels, rows_.count, T(-1));
    for (int64_t i = live_ - 1; i >= 0; --i)
      for (int64_t j = ends_[i]; j < ends_[i + 1]; ++j)
        if (values_[j] == tops_[listed_[j]]) labels[listed_[j]] = m_.live[i];
  }

  // Leaves each row's log2-density, and responsibilities that still need multiplying by normalisers_.
  void Exponentiate() {
    const int64_t pairs = ends_[live_];
    const Position* const listed = listed_;
    T *const values = values_, *const totals = totals_;
    std::fill_n(totals, rows_.padded, T(0));
    std::fill_n(values + pairs, kSpare, T(0));
    for (int64_t j = 0; j < pairs; j += kStrip) {
      Vec powers[4];
      UNROLLED for (int v = 0; v < 4; ++v)
        powers[v] = L::Load(values + j + v * kLanes) - L::Gather(tops_, listed + j + v * kLanes);
      L::template Exp2<4>(powers);
      UNROLLED for (int v = 0; v < 4; ++v) L::Store(values + j + v * kLanes, powers[v]);
    }
    for (int64_t j = 0; j < pairs; ++j) totals[listed[j]] += values[j];
    for (int64_t row = 0; row < rows_.padded; row += kLanes)
      Normalise<T>(L::Load(tops_ + row), L::Load(totals + row), rows_.weights + row, densities_ + row,
                   normalisers_ + row);
  }

  void Accumulate(Accumulator<T>& accumulator) {
    accumulator.AddRows(rows_, densities_);
    if (!accumulator.wants_moments()) return;
    T *const responsibilities = responsibilities_, *const factors = normalisers_;
    for (int64_t row = 0; row < rows_.count; ++row) factors[row] *= rows_.weights[row];
    for (int64_t i = 0; i < live_; ++i) {
      const Position* const listed = listed_ + ends_[i];
      const T* const powers = values_ + ends_[i];
      const int64_t count = ends_[i + 1] - ends_[i];
      Vec total{};
      for (int64_t j = 0; j < count; j += kLanes)
        total += L::Keep(L::First(count - j), L::Load(powers + j) * L::Gather(factors, listed + j));
      for (int64_t j = 0; j < count; ++j) responsibilities[listed[j]] = powers[j] * factors[listed[j]];
      accumulator.AddComponent(m_.live[i], rows_.values, responsibilities, listed, count,
                               L::SumOfLanes(total));
    }
  }

  const Mixture<T>& m_;
  const Screen<T>& screen_;
  Screener<T> screener_;
  const int64_t room_, strips_, live_;
  int resting_ = 0;
  Rows<T> rows_;
  const Buffer<uint64_t> masks_;
  const Buffer<int64_t> ends_;  // live component i's pairs run from ends_[i] to ends_[i + 1]
  const Buffer<Position> listed_;
  const Buffer<T> values_, tops_, totals_, densities_, normalisers_, responsibilities_;
};

}  // namespace jaxgmm
