// Greedy k-means++, as in core/init/kmeans.py. Without it, a fit of 20 steps takes 1.3 to 1.6 times as long.
#pragma once

#include <vector>

#include "products.h"

namespace jaxgmm {

template <typename T>
class Seeding {
  USING_LANES;

 public:
  Seeding(const T* z, const T* weights, int64_t rows, int64_t dims) : z_(z), rows_(rows), dims_(dims) {
    while (rows_ > 1 && weights[rows_ - 1] == 0) --rows_;
    padded_ = RoundUp(rows_, kStrip);
    weights_.assign(weights, weights + rows_);
    weights_.resize(padded_);
    strips_.resize(padded_ * dims);
    for (int64_t row = 0; row < rows_; ++row)
      for (int64_t d = 0; d < dims; ++d)
        strips_[row / kStrip * kStrip * dims + d * kStrip + row % kStrip] = z[row * dims + d];
  }

  // `draws` holds `trials` uniform numbers for each of `seeds` seeds. Writes each seed's row to `chosen`.
  void Run(const T* draws, int64_t seeds, int64_t trials, int32_t* chosen) const {
    std::vector<T> nearest(padded_, L::kMost), tried(trials * padded_), masses = weights_;
    std::vector<int64_t> picks(trials);
    for (int64_t seed = 0; seed < seeds; ++seed) {
      const int64_t count = seed == 0 ? 1 : trials;
      if (!Draw(masses, draws + seed * trials, count, picks.data())) {  // every row is a seed already
        std::fill(chosen + seed, chosen + seeds, seed ? chosen[0] : 0);
        return;
      }
      const int64_t winner = TryEach(picks.data(), count, nearest.data(), tried.data());
      const T* const best = &tried[winner * padded_];
      chosen[seed] = picks[winner];
      for (int64_t row = 0; row < rows_; ++row) {
        nearest[row] = best[row];
        masses[row] = weights_[row] * best[row];
      }
    }
  }

 private:
  bool Draw(const std::vector<T>& masses, const T* uniforms, int64_t count, int64_t* picks) const {
    std::vector<double> ends(padded_ / kStrip);
    double total = 0;
    for (size_t strip = 0; strip < ends.size(); ++strip) {
      const T* const at = &masses[strip * kStrip];
      ends[strip] = total += L::SumOfLanes(L::Load(at) + L::Load(at + kLanes) + L::Load(at + 2 * kLanes) +
                                           L::Load(at + 3 * kLanes));
    }
    if (!(total > 0)) return false;
    for (int64_t i = 0; i < count; ++i) {
      const double target = uniforms[i] * total;
      const int64_t strip = std::upper_bound(ends.begin(), ends.end() - 1, target) - ends.begin();
      double before = strip ? ends[strip - 1] : 0;
      picks[i] = strip * kStrip;
      for (int64_t row = strip * kStrip; row < (strip + 1) * kStrip && before <= target;
           before += masses[row++])
        if (masses[row] > 0) picks[i] = row;
    }
    return true;
  }

  // Writes the distances to the nearest seed that each pick would leave, and returns the best pick's
  // position.
  int64_t TryEach(const int64_t* picks, int64_t count, const T* nearest, T* tried) const {
    std::vector<double> potentials(count);
    for (int64_t row = 0; row < padded_; row += kStrip)
      InGroups<kRegisters / 8>(count, [&](auto picked, int64_t i) {
        TryOnStrip<picked()>(picks + i, row, nearest, tried + i * padded_, &potentials[i]);
      });
    // The first of those that tie, so that rounding does not choose among them.
    const double tie = *std::min_element(potentials.begin(), potentials.end()) * (1 + 1e-5);
    int64_t winner = 0;
    while (potentials[winner] > tie) ++winner;
    return winner;
  }

  template <int kPicks>
  void TryOnStrip(const int64_t* picks, int64_t row, const T* nearest, T* tried, double* potentials) const {
    Vec distances[kPicks][4] = {};
    for (int64_t d = 0; d < dims_; ++d)
      UNROLLED for (int i = 0; i < kPicks; ++i)
        UNROLLED for (int v = 0; v < 4; ++v) {
          const Vec residual =
              L::Load(&strips_[row * dims_ + d * kStrip + v * kLanes]) - L::Splat(z_[picks[i] * dims_ + d]);
          distances[i][v] = Fma(residual, residual, distances[i][v]);
        }
    UNROLLED for (int i = 0; i < kPicks; ++i) {
      Vec potential{};
      UNROLLED for (int v = 0; v < 4; ++v) {
        const int64_t at = row + v * kLanes;
        const Vec distance = distances[i][v] < L::Load(nearest + at) ? distances[i][v] : L::Load(nearest + at);
        L::Store(tried + i * padded_ + at, distance);
        potential = Fma(distance, L::Load(&weights_[at]), potential);
      }
      potentials[i] += L::SumOfLanes(potential);
    }
  }

  const T* const z_;
  int64_t rows_, dims_, padded_;
  std::vector<T> weights_, strips_;  // strips_ holds (strip, column, row in strip)
};

}  // namespace jaxgmm
