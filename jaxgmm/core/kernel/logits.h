// The inner loops that compute logits: each row's log2(weight * density) under each component.
#pragma once

#include "mixture.h"

namespace jaxgmm {

// Fetches some bytes from memory, a little at each of a loop's iterations.
class Prefetcher {
 public:
  Prefetcher(uintptr_t begin, uintptr_t end, int64_t iterations)
      : next_(begin), end_(end), lines_(CeilDivide(end - begin, kLineBytes * iterations)) {}

  void Advance() {
    for (int64_t line = 0; line < lines_ && next_ < end_; ++line, next_ += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
  }

 private:
  uintptr_t next_, end_;
  int64_t lines_;
};

// Of a strip's columns, for components without axes of their own. Component k's go to logits + k * stride.
// For those that are near, the columns are differences from the middle.
template <bool kAreNear, typename T>
void DiagonalLogits(const Mixture<T>& m, const T* columns, T* logits, int64_t stride, Prefetcher& ahead) {
  USING_LANES;
  const std::vector<int32_t>& chosen = kAreNear ? m.near : m.far;
  const int64_t dims = m.dims, count = chosen.size();
  for (int64_t i = 0; i < count; i += kComponentsAtOnce) {
    ahead.Advance();
    int64_t k[kComponentsAtOnce];
    const T* terms[kComponentsAtOnce];
    Vec distance[kComponentsAtOnce][4];
    UNROLLED for (int c = 0; c < kComponentsAtOnce; ++c) {
      k[c] = chosen[std::min(i + c, count - 1)], terms[c] = m.terms + 2 * k[c] * dims;
      UNROLLED for (int v = 0; v < 4; ++v) distance[c][v] = Vec{};
    }
    int64_t d = 0;
    do {
      UNROLLED for (int c = 0; c < kComponentsAtOnce; ++c) {
        const Vec factor = L::Splat(terms[c][2 * d]), shift = L::Splat(terms[c][2 * d + 1]);
        UNROLLED for (int v = 0; v < 4; ++v) {
          const Vec x = L::Load(columns + d * kStrip + v * kLanes),
                    y = kAreNear ? Fma(x, factor, shift) : x - shift;
          distance[c][v] = Fma(kAreNear ? y : y * factor, y, distance[c][v]);
        }
      }
    } while (++d < dims);
    UNROLLED for (int c = 0; c < kComponentsAtOnce; ++c) {
      const Vec offset = L::Splat(m.offsets[k[c]]);
      UNROLLED for (int v = 0; v < 4; ++v)
        L::Store(logits + k[c] * stride + v * kLanes, offset - distance[c][v]);
    }
  }
}

constexpr int kFullVectors = kRegisters / 8;  // of rows, to go with kAxesAtOnce

// Adds the squares of the residuals along one panel of axes, and returns the next panel. In an upper
// triangle, `depth` columns count for all of its axes, and each later one for an axis fewer.
template <int kAxes, bool kUpper, typename T>
INLINE const T* AddPanel(const T* panel, const T* residuals, int64_t depth,
                         typename Lanes<T>::Vec* distance) {
  USING_LANES;
  Vec y[kAxes][kFullVectors];
  const auto add_column = [&](int first_axis, bool fresh) __attribute__((always_inline)) {
    UNROLLED for (int a = 0; a < kAxes; ++a)
      UNROLLED for (int v = 0; v < kFullVectors; ++v) {
        const Vec residual = L::Load(residuals + v * kLanes), entry = L::Splat(panel[a]);
        if (a >= first_axis) y[a][v] = fresh ? residual * entry : Fma(residual, entry, y[a][v]);
      }
    panel += kAxes, residuals += kFullVectors * kLanes;
  };
  add_column(0, true);
  while (--depth) add_column(0, false);
  if constexpr (kUpper)
    UNROLLED for (int a = 1; a < kAxes; ++a) add_column(a, false);
  UNROLLED for (int v = 0; v < kFullVectors; ++v) {
    Vec squares = y[0][v] * y[0][v];
    UNROLLED for (int a = 1; a < kAxes; ++a) squares = Fma(y[a][v], y[a][v], squares);
    distance[v] += squares;
  }
  return panel;
}

// Of `rows` rows, in strips of columns, for component k with axes of its own. `residuals` holds one strip.
template <bool kUpper, typename T>
void FullLogits(const Mixture<T>& m, int64_t k, const T* strips, int64_t rows, T* residuals, T* logits) {
  USING_LANES;
  constexpr int kRows = kFullVectors * kLanes;
  const int64_t dims = m.dims, first = m.FirstPanel();
  const T* const mean = m.means + k * dims;
  for (int64_t row = 0; row < rows; row += kRows) {
    const T* const columns = strips + row / kStrip * kStrip * m.width + row % kStrip;
    for (int64_t d = 0; d < dims; ++d) {
      const Vec own = L::Splat(mean[d]);
      UNROLLED for (int v = 0; v < kRows; v += kLanes)
        L::Store(residuals + d * kRows + v, L::Load(columns + d * kStrip + v) - own);
    }
    Vec distance[kFullVectors] = {};
    const T* panel = m.panels + k * dims * dims;
    WithConstant<kAxesAtOnce>(first, [&](auto axes) __attribute__((always_inline)) {
      panel = AddPanel<axes(), kUpper>(panel, residuals, kUpper ? 1 : dims, distance);
    });
    for (int64_t j = first; j < dims; j += kAxesAtOnce)
      panel = AddPanel<kAxesAtOnce, kUpper>(panel, residuals, kUpper ? j + 1 : dims, distance);
    UNROLLED for (int v = 0; v < kFullVectors; ++v)
      L::Store(logits + row + v * kLanes, m.offsets[k] - distance[v]);
  }
}

constexpr int kListedAtOnce = 8;

// Of the listed rows, for one component without axes of its own. It reads and writes whole groups of them.
template <typename T>
void ListedLogits(const T* rows, int64_t stride, int64_t width, const Position* listed, int64_t count,
                  const T* mean, const T* precisions, T offset, T* logits) {
  USING_LANES;
  constexpr int kGroup = std::max(kLanes, kListedAtOnce);
  for (int64_t i = 0; i < count; i += kGroup) {
    Vec distance[kGroup];
    UNROLLED for (int first = 0; first < kGroup; first += kListedAtOnce) {
      const T* own[kListedAtOnce];
      UNROLLED for (int r = 0; r < kListedAtOnce; ++r)
        own[r] = rows + listed[i + first + r] * stride, distance[first + r] = Vec{};
      int64_t d = 0;
      do {
        const Vec centre = L::Load(mean + d), precision = L::Load(precisions + d);
        UNROLLED for (int r = 0; r < kListedAtOnce; ++r) {
          const Vec residual = centre - L::Load(own[r] + d);
          distance[first + r] = Fma(residual * precision, residual, distance[first + r]);
        }
      } while ((d += kLanes) < width);
    }
    UNROLLED for (int r = 0; r < kGroup; r += kLanes)
      L::Store(logits + i + r, offset - L::SumOfEach(distance + r));
  }
}

}  // namespace jaxgmm
