// What the kernel can be asked for, on plain arrays. `Run` is built once for each instruction set.
#pragma once

#include <cstdint>
#include <vector>

#include "threads.h"

namespace jaxgmm {

enum Job : int32_t {
  kSums,
  kDensities,
  kLabels,
  kShares,
  kLogJoint,  // of a Problem's arrays
  kSeeds,     // of rows, their weights and the draws
  kCholesky,
  kInverse,
  kProduct,
  kSymmetricProduct,  // of one square matrix, or two
};

// How many (D, D) matrices a model's axes, or its sums of products, consist of.
enum Matrices : int32_t { kNone = 0, kShared = 1, kEach = 2 };

struct Array {
  void* data;
  std::vector<int64_t> shape;
};

// Every array may have the same number of leading batch axes, each of full length or of length 1.
struct Request {
  Job job;
  Matrices axes, products;
  bool single;  // float, or else double
  Array out;
  std::vector<Array> arrays;
};

// Says whether memory sufficed.
bool Run(const Request& request, const Workers& workers);

}  // namespace jaxgmm
