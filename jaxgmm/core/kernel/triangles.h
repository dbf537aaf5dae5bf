// The linear algebra of an M-step on NumPy arrays. NumPy has nothing for triangular matrices, takes a stack's
// members one at a time, and leaves BLAS's threads spinning on the cores that the next pass needs.
// Without it, a full fit of 1,000 rows of 256 columns takes 2.5 times as long on one core.
#pragma once

#include <cmath>

#include "products.h"

namespace jaxgmm {

// A copy of a square matrix, with zeros to fill whole blocks.
template <typename T>
struct Square {
  Square(int64_t dims, int64_t stride)
      : values(ProductsSize(dims, stride) + kProductRows, 0), dims(dims), stride(stride) {}
  template <typename From>
  Square(const From* from, int64_t dims) : Square(dims, StrideFor<T>(dims)) {
    PadRows(from, dims, dims, stride, +values);
  }

  T* operator[](int64_t row) const { return values + row * stride; }

  template <typename To>
  void Write(To* out) const {
    for (int64_t i = 0; i < dims; ++i) std::copy_n((*this)[i], dims, out + i * dims);
  }

  // Calls body(vectors, column) for groups of vectors that cover the columns from `begin` on.
  template <typename Body>
  void InGroupsFrom(int64_t begin, Body body) const {
    constexpr int kLanes = Lanes<T>::kLanes;
    InGroups<kProductVectors>(CeilDivide(dims, kLanes) - begin / kLanes, [&](auto vectors, int64_t first) {
      body(vectors, (begin / kLanes + first) * kLanes);
    });
  }

  const Buffer<T> values;
  const int64_t dims, stride;
};

// The upper-triangular U with U.T @ U equal to the matrix; NaN if that is not positive definite.
template <typename T>
void Cholesky(const T* matrix, int64_t dims, T* out) {
  const Square<double> u(matrix, dims);
  const Buffer<double> known(kProductRows * u.stride, 0);
  for (int64_t block = 0; block < dims; block += kProductRows) {
    if (block > 0)
      u.InGroupsFrom(block, [&](auto vectors, int64_t d) {
        MultiplyBlock<vectors(), false>(u[0] + block, 1, u.stride, u[0] + d, u.stride, block, known + d);
      });
    for (int64_t i = block; i < std::min(block + kProductRows, dims); ++i) {
      AddMultiple(-1, known + (i - block) * u.stride + i, dims - i, u[i] + i);
      for (int64_t j = block; j < i; ++j) AddMultiple(-u[j][i], u[j] + i, dims - i, u[i] + i);
      if (!(u[i][i] > 0)) return void(std::fill_n(out, dims * dims, NAN));
      const double factor = 1 / std::sqrt(u[i][i]);
      std::fill_n(u[i], i, 0);
      for (int64_t d = i; d < dims; ++d) u[i][d] *= factor;
    }
  }
  u.Write(out);
}

// By substitution from the last row. The diagonal is exactly that of the reciprocals.
template <typename T>
void InvertUpper(const T* matrix, int64_t dims, T* out) {
  const Square<double> u(matrix, dims), inverse(dims, u.stride);
  for (int64_t end = RoundUp(dims, kProductRows); end > 0; end -= kProductRows) {
    const int64_t block = end - kProductRows;
    if (end < dims)
      u.InGroupsFrom(end, [&](auto vectors, int64_t d) {
        const int64_t depth = std::min(dims, d + vectors * Lanes<double>::kLanes) - end;
        MultiplyBlock<vectors(), false>(u[block] + end, u.stride, 1, inverse[end] + d, u.stride, depth,
                                        inverse[block] + d);
      });
    for (int64_t last = std::min(end, dims) - 1, i = last; i >= block; --i) {
      for (int64_t j = i + 1; j <= last; ++j) AddMultiple(u[i][j], inverse[j] + j, dims - j, inverse[i] + j);
      const double factor = inverse[i][i] = 1 / u[i][i];
      for (int64_t d = i + 1; d < dims; ++d) inverse[i][d] *= -factor;
    }
  }
  inverse.Write(out);
}

// left @ right, passing over the zeros of either that is upper triangular.
template <typename T>
void Product(const T* left, const T* right, int64_t dims, T* out) {
  const Square<T> a(left, dims), b(right, dims), product(dims, a.stride);
  const bool a_upper = IsUpper(left, dims), b_upper = IsUpper(right, dims);
  b.InGroupsFrom(0, [&](auto vectors, int64_t d) {
    const int64_t end = b_upper ? std::min(dims, d + vectors * Lanes<T>::kLanes) : dims;
    for (int64_t i = 0; i < (a_upper ? end : dims); i += kProductRows) {
      const int64_t begin = a_upper ? i : 0;
      MultiplyBlock<vectors(), false>(a[i] + begin, a.stride, 1, b[begin] + d, a.stride, end - begin,
                                      product[i] + d);
    }
  });
  product.Write(out);
}

// left.T @ right, which must be symmetric, likewise.
template <typename T>
void SymmetricProduct(const T* left, const T* right, int64_t dims, T* out) {
  const Square<T> a(left, dims), b(right, dims), upper(dims, a.stride);
  const bool a_upper = IsUpper(left, dims);
  b.InGroupsFrom(0, [&](auto vectors, int64_t d) {
    for (int64_t i = 0; i < std::min(dims, d + vectors * Lanes<T>::kLanes); i += kProductRows) {
      const int64_t depth = a_upper ? std::min(dims, i + kProductRows) : dims;
      MultiplyBlock<vectors(), false>(a[0] + i, 1, a.stride, b[0] + d, a.stride, depth, upper[i] + d);
    }
  });
  Mirror(upper[0], 1, a.stride, dims, out, dims);
}

}  // namespace jaxgmm
