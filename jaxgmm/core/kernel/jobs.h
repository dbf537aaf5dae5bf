// What the kernel can be asked for, on plain arrays.
// Every array may have the same number of leading batch axes, each of full length or of length 1.
#pragma once

#include "seeding.h"
#include "threads.h"
#include "tile.h"

namespace jaxgmm {

enum Job : int32_t { kSums = 0, kDensities = 1, kLabels = 2, kShares = 3, kLogJoint = 4, kSeeds = 5 };

struct Array {
  void* data;
  std::vector<int64_t> shape;
  int64_t size() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }
};

struct Request {
  Job job;
  Matrices axes, products;
  bool single;  // float, or else double
  Array out;
  std::vector<Array> arrays;  // as in Problem; for seeds, the rows, their weights and the draws
};

constexpr int64_t kPartialSumBytes = 1 << 29;

template <typename T>
class Batch {
 public:
  Batch(const Request& request, const Workers& workers) : r_(request) {
    const auto& x = r_.arrays[0].shape;
    const size_t rank = x.size() - 2;
    shape_.assign(rank, 1);
    for (const Array& array : r_.arrays)
      for (size_t axis = 0; axis < rank; ++axis)
        if (array.shape[axis] != 1) shape_[axis] = array.shape[axis];
    for (int64_t length : shape_) members *= length;
    rows = x[rank], dims = x[rank + 1], components = r_.arrays[2].shape[rank];
    width = RoundUp(dims, Lanes<T>::kLanes);
    matrices = r_.products == kEach ? components : r_.products == kShared;
    const double work = double(members) * rows * components * (dims + 8) * (r_.axes == kEach ? dims / 4 + 1 : 1);
    threads = std::max<int64_t>(1, std::min<double>(workers.most, work / workers.work_each));
    // Each part of a member has sums of its own, so the result does not depend on which thread ran it.
    const int64_t wanted = threads == 1 ? 1 : 4 * threads / std::max<int64_t>(members, 1);
    const int64_t affordable = kPartialSumBytes / ((2 * components + matrices * dims) * width * 8);
    parts = std::max<int64_t>(1, std::min({wanted, RoundUp(rows, kTileRows) / kTileRows, affordable}));
  }

  Problem<T> operator[](int64_t member) const {
    const auto at = [&](int array) { return Slice(array, member); };
    return {rows, dims, components, r_.axes, r_.products, at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }

  const T* Slice(int array, int64_t member) const {
    const auto& lengths = r_.arrays[array].shape;
    int64_t stride = 1, offset = 0;
    for (size_t axis = shape_.size(); axis < lengths.size(); ++axis) stride *= lengths[axis];
    for (size_t axis = shape_.size(); axis-- > 0; member /= shape_[axis], stride *= lengths[axis])
      offset += member % shape_[axis] % lengths[axis] * stride;
    return static_cast<const T*>(r_.arrays[array].data) + offset;
  }

  int64_t members = 1, rows, dims, width, components, matrices, threads, parts;

 private:
  const Request& r_;
  std::vector<int64_t> shape_;
};

// Each row's log2-density, label, responsibilities or logits; zero for a row without weight.
template <typename T>
bool ForEachRow(const Batch<T>& batch, const Request& request, const Workers& workers) {
  T* const out = static_cast<T*>(request.out.data);
  const Depth depth = request.job == kLogJoint ? kLogits : request.job == kLabels ? kLikeliest : kExponentials;
  std::fill_n(out, request.out.size(), T(0));
  return ParallelFor(workers, batch.threads, batch.members * batch.parts, [&](int64_t task) {
    const FlushSubnormals flush;
    const int64_t member = task / batch.parts;
    Tile<T> tile(batch[member]);
    for (int64_t row = task % batch.parts * kTileRows; row < batch.rows; row += batch.parts * kTileRows) {
      if (!tile.Read(row, depth)) continue;
      const int64_t at = member * batch.rows + row;
      if (request.job == kShares) tile.WriteShares(out + at * batch.components, batch.rows - row);
      else if (request.job == kLogJoint) tile.WriteLogits(out + at * batch.components, batch.rows - row);
      else tile.WriteDensities(out + at, batch.rows - row);
    }
  });
}

// Writes a member's sums end to end: log2-likelihood, weight, then any counts, first, second and products.
template <typename T>
void WriteTotals(const Sums* parts, const Batch<T>& batch, T* out) {
  const auto write = [&](auto value) {
    double total = 0;
    for (int64_t part = 0; part < batch.parts; ++part) total += value(parts[part]);
    *out++ = total;
  };
  write([](const Sums& sums) { return sums.log2_likelihood; });
  write([](const Sums& sums) { return sums.weight; });
  if (parts->counts.empty()) return;
  for (int64_t k = 0; k < batch.components; ++k) write([&](const Sums& sums) { return sums.counts[k]; });
  for (const auto moment : {&Sums::first, &Sums::second})
    for (int64_t k = 0; k < batch.components; ++k)
      for (int64_t d = 0; d < batch.dims; ++d)
        write([&](const Sums& sums) { return (sums.*moment)[k * batch.width + d]; });
  for (int64_t k = 0; k < batch.matrices; ++k)
    for (int64_t i = 0; i < batch.dims; ++i)
      for (int64_t j = 0; j < batch.dims; ++j) {
        const int64_t at = (k * batch.dims + std::max(i, j)) * batch.width + std::min(i, j);
        write([&](const Sums& sums) { return sums.products[at]; });
      }
}

// A result of length 2 asks for the likelihood and the weight alone.
template <typename T>
bool Statistics(const Batch<T>& batch, const Array& out, const Workers& workers) {
  const int64_t length = out.shape.back();
  std::vector<Sums> sums(batch.members * batch.parts);
  std::vector<std::atomic<int64_t>> finished(batch.members);
  return ParallelFor(workers, batch.threads, sums.size(), [&](int64_t task) {
    const FlushSubnormals flush;
    const int64_t member = task / batch.parts;
    Sums& own = sums[task];
    own.counts.resize(length > 2 ? batch.components : 0);
    own.first.resize(own.counts.size() * batch.width);
    own.second.resize(own.counts.size() * batch.width);
    own.products.resize(batch.matrices * batch.dims * batch.width);
    Tile<T> tile(batch[member]);
    for (int64_t row = task % batch.parts * kTileRows; row < batch.rows; row += batch.parts * kTileRows)
      if (tile.Read(row)) tile.AddSums(own);
    if (++finished[member] < batch.parts) return;
    Sums* const parts = &sums[member * batch.parts];
    WriteTotals(parts, batch, static_cast<T*>(out.data) + member * length);
    std::fill_n(parts, batch.parts, Sums{});
  });
}

// The rows chosen as seeds, as 32-bit integers.
template <typename T>
bool Seeds(const Batch<T>& batch, const Request& request, const Workers& workers) {
  return ParallelFor(workers, batch.threads, batch.members, [&](int64_t member) {
    const FlushSubnormals flush;
    Seeding<T>(batch.Slice(0, member), batch.Slice(1, member), batch.rows, batch.dims)
        .Run(batch.Slice(2, member), batch.components, request.arrays[2].shape.back(),
             static_cast<int32_t*>(request.out.data) + member * batch.components);
  });
}

template <typename T>
bool RunIn(const Request& request, const Workers& workers) {
  const Batch<T> batch(request, workers);
  if (request.job == kSeeds) return Seeds(batch, request, workers);
  return request.job == kSums ? Statistics(batch, request.out, workers) : ForEachRow(batch, request, workers);
}

// Says whether memory sufficed.
inline bool Run(const Request& request, const Workers& workers) {
  return request.single ? RunIn<float>(request, workers) : RunIn<double>(request, workers);
}

}  // namespace jaxgmm
