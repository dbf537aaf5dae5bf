// Shares a request's members, or each member's rows, among the threads.
#include <optional>

#include "seeding.h"
#include "sparse.h"
#include "threefry.h"
#include "totals.h"
#include "triangles.h"

namespace jaxgmm {
namespace {

// Each part of the rows has its own statistics, so the result does not depend on which thread ran it.
constexpr int64_t kPartsPerThread = 4;
constexpr int64_t kCheapPartBytes = 1 << 21, kMostPartsBytes = 1 << 29;

template <typename T>
class Batch {
 public:
  explicit Batch(const Request& request) : r_(request) {
    const auto& x = r_.arrays[0].shape;
    const size_t rank = x.size() - 2;
    shape_.assign(rank, 1);
    for (const Array& array : r_.arrays)
      for (size_t axis = 0; axis < rank; ++axis)
        if (array.shape[axis] != 1) shape_[axis] = array.shape[axis];
    for (int64_t length : shape_) members *= length;
    rows = x[rank], dims = x[rank + 1], components = r_.job > kSeeds ? 0 : r_.arrays[2].shape[rank];
    factors = r_.axes == kLowRank ? r_.arrays[7].shape.back() : 0;
    for (size_t axis = rank; axis < r_.out.shape.size(); ++axis) out_size *= r_.out.shape[axis];
  }

  Problem<T> operator[](int64_t member) const {
    const auto at = [&](int array) { return Slice(array, member); };
    return {r_.job, rows,  dims,  components, factors, r_.axes, r_.products, at(0),
            at(1),  at(2), at(3), at(4),      at(5),   at(6),   at(7)};
  }

  const T* Slice(int array, int64_t member) const {
    const auto& lengths = r_.arrays[array].shape;
    int64_t stride = 1, offset = 0;
    for (size_t axis = shape_.size(); axis < lengths.size(); ++axis) stride *= lengths[axis];
    for (size_t axis = shape_.size(); axis-- > 0; member /= shape_[axis], stride *= lengths[axis])
      offset += member % shape_[axis] % lengths[axis] * stride;
    return static_cast<const T*>(r_.arrays[array].data) + offset;
  }

  // Of one member.
  double Work() const {
    if (r_.job > kSeeds) return double(dims) * dims * (dims / 8 + 16);
    const bool own = r_.axes == kEach || r_.products == kEach;
    const int64_t each = own ? dims / 4 + 1 : factors / 2 + 1;
    return double(rows) * (components * (dims + 8) * each + (r_.axes == kShared) * dims * dims);
  }

  int64_t members = 1, rows, dims, components, factors, out_size = 1;

 private:
  const Request& r_;
  std::vector<int64_t> shape_;
};

template <typename T>
int64_t CountParts(const Problem<T>& p, int64_t threads) {
  if (threads == 1) return 1;
  const int64_t matrices = p.products_kind == kEach ? p.components : p.products_kind == kShared;
  const int64_t bytes = ((2 + p.rank) * p.components + matrices * p.dims) * p.dims * sizeof(double);
  return std::clamp<int64_t>(kMostPartsBytes / bytes, 1,
                             bytes <= kCheapPartBytes ? kPartsPerThread * threads : threads);
}

// One member's pass. Statistics of length 2 are the likelihood and the weight alone.
template <typename T>
void Pass(const Problem<T>& problem, const Workers& workers, int64_t threads, T* out, int64_t out_size) {
  const FlushSubnormals flush;
  const Mixture<T> mixture(problem, workers);
  if (mixture.live.empty() || problem.rows == 0) return void(std::fill_n(out, out_size, T(0)));
  std::optional<Screen<T>> screen;
  if (Screen<T>::Serves(problem)) screen.emplace(mixture);
  // Parts take blocks by turns, since any padding is at the end. All get about as many rows.
  const int64_t parts = CountParts(problem, threads);
  const int64_t most =
      screen ? SparseTile<T>::Room(problem) : std::max<int64_t>(DenseTile<T>::Room(problem), 512);
  const int64_t blocks = RoundUp(CeilDivide(problem.rows, most), parts);
  const int64_t block = std::min(most, RoundUp(CeilDivide(problem.rows, blocks), kScreenStrip));
  std::vector<Stats> stats(std::min(parts, CeilDivide(problem.rows, block)));
  ParallelFor(workers, threads, stats.size(), [&](int64_t part) {
    const FlushSubnormals flush;
    Accumulator<T> accumulator(mixture, problem.job == kStats && out_size > 2, stats[part]);
    DenseTile<T> dense(mixture);
    std::optional<SparseTile<T>> sparse;
    if (screen) sparse.emplace(mixture, *screen);
    for (int64_t begin = part * block; begin < problem.rows; begin += parts * block) {
      const int64_t end = std::min(begin + block, problem.rows);
      if (!sparse || !sparse->Take(begin, end, accumulator, out)) dense.Take(begin, end, accumulator, out);
    }
  });
  if (problem.job == kStats) Totals<T>(mixture, stats).Write(workers, out);
}

// A job that one thread does for each member.
template <typename T>
void RunWhole(const Request& request, const Batch<T>& batch, int64_t member) {
  const FlushSubnormals flush;
  const T* const first = batch.Slice(0, member);
  const int64_t at = member * batch.out_size;
  if (request.job == kSeeds)  // the rows chosen, as 32-bit integers
    return Seeding<T>(first, batch.Slice(1, member), batch.rows, batch.dims)
        .Run(batch.Slice(2, member), batch.components, request.arrays[2].shape.back(),
             static_cast<int32_t*>(request.out.data) + at);
  T* const out = static_cast<T*>(request.out.data) + at;
  if (request.job == kCholesky) Cholesky(first, batch.dims, out);
  else if (request.job == kInverse) InvertUpper(first, batch.dims, out);
  else
    (request.job == kProduct ? Product<T> : SymmetricProduct<T>)(first, batch.Slice(1, member), batch.dims,
                                                                 out);
}

template <typename T>
void RunIn(const Request& request, const Workers& workers) {
  const Batch<T> batch(request);
  const int64_t members = batch.members, each = workers.For(batch.Work()),
                all = workers.For(members * batch.Work());
  const auto pass = [&](int64_t member, const Workers& own, int64_t threads) {
    Pass(batch[member], own, threads, static_cast<T*>(request.out.data) + member * batch.out_size,
         batch.out_size);
  };
  if (request.job >= kSeeds)
    ParallelFor(workers, all, members, [&](int64_t member) { RunWhole(request, batch, member); });
  else if (members >= kPartsPerThread * all || each < std::min(all, members))
    ParallelFor(workers, all, members, [&](int64_t member) { pass(member, {}, 1); });
  else
    for (int64_t member = 0; member < members; ++member) pass(member, workers, each);
}

}  // namespace

bool Run(const Request& request, const Workers& workers) {
  try {
    (request.single ? RunIn<float> : RunIn<double>)(request, workers);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

void Threefry(uint32_t key0, uint32_t key1, uint64_t first, int64_t count, uint32_t* out) {
  ThreefryWords(key0, key1, first, count, out);
}

}  // namespace jaxgmm
