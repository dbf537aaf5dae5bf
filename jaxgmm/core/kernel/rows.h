// A tile of rows in cache: padded to whole vectors, and along any shared axes.
#pragma once

#include "mixture.h"

namespace jaxgmm {

template <typename T>
class Rows {
  USING_LANES;

 public:
  // `room` is a multiple of the strips that will be read.
  Rows(const Mixture<T>& mixture, int64_t room)
      : values(room * mixture.stride), weights(room), m_(mixture),
        unrotated_(mixture.axes_kind == kShared ? kStrip * mixture.stride : 0) {}

  // Takes in the weights of up to `most` rows from row `first`, and says whether any has weight.
  bool Open(int64_t first, int64_t most, int64_t strip = kStrip) {
    begin = first, count = most;
    const bool weighted = m_.job == kStats;
    while (weighted && count > 0 && m_.weights[begin + count - 1] == 0) --count;
    padded = RoundUp(count, strip);
    if (weighted) std::copy_n(m_.weights + begin, count, +weights);
    else std::fill_n(+weights, count, T(1));
    std::fill(weights + count, weights + padded, T(0));
    return count > 0;
  }

  // Rows without weight may hold anything, or lie past the end: they become zeros.
  void ReadStrip(int64_t row) {
    const int64_t dims = m_.dims, stride = m_.stride, last = m_.width - kLanes;
    const bool rotates = m_.axes_kind == kShared;
    const auto within = L::First(dims - last);
    const T *x = m_.x + (begin + row) * dims, *const end = m_.x + m_.rows * dims;
    T* to = rotates ? +unrotated_ : values + row * stride;
    for (int i = 0; i < kStrip; ++i, x += dims, to += stride) {
      if (weights[row + i] == 0) {
        std::fill_n(to, stride, T(0));
        continue;
      }
      if (end - x < last + kLanes) {
        PadRows(x, 1, dims, stride, to);
      } else {
        for (int64_t d = 0; d < last; d += kLanes) L::Store(to + d, L::Load(x + d));
        L::Store(to + last, L::Keep(within, L::Load(x + last)));
      }
      for (int64_t d = 0; rotates && d <= last; d += kLanes)
        L::Store(to + d, L::Load(to + d) - L::Load(m_.padded_centre + d));
    }
    if (rotates)
      Rotate<T>(unrotated_, kStrip, m_.padded_axes, m_.upper[0], dims, stride, values + row * stride);
  }

  // Where the caller's rows lie, for fetching them ahead. Beyond the end there is no harm in that.
  uintptr_t Address(int64_t row) const {
    return reinterpret_cast<uintptr_t>(m_.x) + (begin + row) * m_.dims * sizeof(T);
  }

  int64_t begin = 0, count = 0, padded = 0;
  const Buffer<T> values, weights;

 private:
  const Mixture<T>& m_;
  const Buffer<T> unrotated_;
};

}  // namespace jaxgmm
