// What the kernel can be asked for, on plain arrays. `Run` is built once for each instruction set.
#pragma once

#include <cstdint>
#include <vector>

#include "threads.h"

namespace jaxgmm {

enum Job : int32_t {
  kStats,
  kDensities,
  kLabels,
  kResponsibilities,
  kLogJoint,  // of a Problem's arrays
  kSeeds,     // of rows, their weights and the draws
  kCholesky,
  kInverse,
  kProduct,
  kSymmetricProduct,  // of one square matrix, or two
};

// How many (D, D) matrices a model's axes, or its second moments, consist of. With kLowRank, each
// component has a (D + R, R) basis in place of axes, and the (R, D) products of its coordinates and the rows.
enum Matrices : int32_t { kNone = 0, kShared = 1, kEach = 2, kLowRank = 3 };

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

// The (count, 2) random words of a key's counters from `first` on.
void Threefry(uint32_t key0, uint32_t key1, uint64_t first, int64_t count, uint32_t* out);

// The most threads that a call may use, from NumPy or from XLA. Python sets it on import.
extern std::atomic<int> thread_limit;

}  // namespace jaxgmm
