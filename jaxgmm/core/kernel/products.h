// Matrix products on rows that are padded to whole vectors.
#pragma once

#include "vectors.h"

namespace jaxgmm {

constexpr int kProductRows = 4,
              kProductVectors = kRegisters == 16 ? 3 : 5;  // a block that stays in registers
constexpr int kSlabBytes = 384;  // of each row of the right-hand matrix: so much of it stays in cache

// The distance between padded rows. Long ones that lay a power of two apart would crowd a few cache sets.
template <typename T>
int64_t StrideFor(int64_t dims) {
  const int64_t width = RoundUp(dims, Lanes<T>::kLanes);
  return width * sizeof(T) % (8 * kLineBytes) == 0 ? width + kLineBytes / sizeof(T) : width;
}

// Calls body(constant, first) for groups of at most kMost of so many vectors. None has just one, if it can
// help it.
template <int kMost, typename Body>
INLINE void InGroups(int64_t vectors, Body body) {
  for (int64_t first = 0, count; first < vectors; first += count) {
    const int64_t left = vectors - first;
    count = left <= kMost ? left : left < 2 * kMost ? (left + 1) / 2 : kMost;
    WithConstant<kMost>(count, [&](auto constant) { body(constant, first); });
  }
}

// Row i of the block is the sum over j < depth of a[i * i_step + j * j_step] * b[j]. With kAdd, it is added.
template <int kVectors, bool kAdd, typename T, typename Out>
void MultiplyBlock(const T* a, int64_t i_step, int64_t j_step, const T* b, int64_t stride, int64_t depth,
                   Out* out) {
  USING_LANES;
  Vec total[kProductRows][kVectors];
  UNROLLED for (int i = 0; i < kProductRows; ++i)
    UNROLLED for (int v = 0; v < kVectors; ++v) total[i][v] = Vec{};
  do {
    UNROLLED for (int i = 0; i < kProductRows; ++i)
      UNROLLED for (int v = 0; v < kVectors; ++v)
        total[i][v] = Fma(L::Splat(a[i * i_step]), L::Load(b + v * kLanes), total[i][v]);
    a += j_step, b += stride;
  } while (--depth);
  UNROLLED for (int i = 0; i < kProductRows; ++i)
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      if constexpr (kAdd) L::AddTo(out + i * stride + v * kLanes, total[i][v]);
      else L::Store(out + i * stride + v * kLanes, total[i][v]);
    }
}

// out = rows @ matrix, for `count` rows rounded up to kProductRows. An `upper` triangle takes half the work.
template <typename T>
void Rotate(const T* rows, int64_t count, const T* matrix, bool upper, int64_t dims, int64_t stride, T* out) {
  USING_LANES;
  InGroups<kProductVectors>(CeilDivide(dims, kLanes), [&](auto vectors, int64_t first) {
    const int64_t d = first * kLanes, depth = upper ? std::min(dims, d + vectors * kLanes) : dims;
    for (int64_t i = 0; i < count; i += kProductRows)
      MultiplyBlock<vectors(), false>(rows + i * stride, stride, 1, matrix + d, stride, depth,
                                      out + i * stride + d);
  });
}

// The numbers in a matrix that AddProducts may write to.
inline int64_t ProductsSize(int64_t dims, int64_t stride) { return RoundUp(dims, kProductRows) * stride; }

// Adds the lower triangle of left.T @ right, of `count` rows each. Entries above it are spoilt.
template <typename T>
void AddProducts(const T* left, const T* right, int64_t count, int64_t dims, int64_t stride, double* totals) {
  USING_LANES;
  constexpr int64_t kSlab = kSlabBytes / sizeof(T);
  for (int64_t slab = 0; slab < dims; slab += kSlab)
    for (int64_t i = slab; i < dims; i += kProductRows) {
      const int64_t columns = std::min({i + kProductRows, dims, slab + kSlab}) - slab;
      InGroups<kProductVectors>(CeilDivide(columns, kLanes), [&](auto vectors, int64_t first) {
        const int64_t d = slab + first * kLanes;
        MultiplyBlock<vectors(), true>(left + i, 1, stride, right + d, stride, count,
                                       totals + i * stride + d);
      });
    }
}

inline void AddMultiple(double factor, const double* __restrict from, int64_t count, double* __restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

template <typename T>
bool IsUpper(const T* matrix, int64_t dims) {
  typename Lanes<T>::Whole below = 0;
  for (int64_t i = 1; i < dims && !below; ++i)
    for (int64_t j = 0; j < i; ++j) below |= matrix[i * dims + j] != 0;
  return !below;
}

// The whole of a symmetric matrix from half[i * i_step + j * j_step] for j <= i, in blocks that stay in
// cache.
template <typename From, typename To>
void Mirror(const From* half, int64_t i_step, int64_t j_step, int64_t dims, To* out, int64_t stride) {
  constexpr int64_t kBlock = 8;
  for (int64_t block = 0; block < dims; block += kBlock)
    for (int64_t i = block; i < dims; ++i)
      for (int64_t j = block; j < std::min(block + kBlock, i + 1); ++j)
        out[i * stride + j] = out[j * stride + i] = half[i * i_step + j * j_step];
}

// Copies `count` rows of `dims` numbers into padded ones.
template <typename From, typename To>
void PadRows(const From* from, int64_t count, int64_t dims, int64_t stride, To* to) {
  for (int64_t i = 0; i < count; ++i)
    std::fill(std::copy_n(from + i * dims, dims, to + i * stride), to + (i + 1) * stride, 0);
}

}  // namespace jaxgmm
