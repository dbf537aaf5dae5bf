// The kernel's entry points, as XLA custom calls, and the Python module that hands them to JAX.
// Every array may have the same number of leading batch axes, each of full length or of length 1.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "seeding.h"
#include "threads.h"
#include "tile.h"

namespace jaxgmm {
namespace {

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::ResultBuffer<ffi::F32>;

constexpr double kWorkPerThread = 4e5;  // below this many row-component-columns, waking a thread costs more
constexpr int64_t kPartialSumBytes = 1 << 29;

class Batch {
 public:
  Batch(ffi::RemainingArgs& arguments, int32_t axes, int32_t products, int64_t pool_threads)
      : axes_(Matrices(axes)), products_(Matrices(products)) {
    for (size_t i = 0; i < arguments.size(); ++i) arrays_.push_back(*arguments.get<In>(i));
    const auto x = arrays_[0].dimensions();
    const size_t rank = x.size() - 2;
    shape_.assign(rank, 1);
    for (const In& array : arrays_)
      for (size_t axis = 0; axis < rank; ++axis)
        if (array.dimensions()[axis] != 1) shape_[axis] = array.dimensions()[axis];
    for (int64_t length : shape_) members *= length;
    rows = x[rank], dims = x[rank + 1], components = arrays_[2].dimensions()[rank];
    tiles = RoundUp(rows, kTileRows) / kTileRows;
    matrices = products == kEach ? components : products == kShared;
    const double work = double(members) * rows * components * (dims + 8) * (axes == kEach ? dims / 4 + 1 : 1);
    threads = std::max<int64_t>(1, std::min<double>(pool_threads, work / kWorkPerThread));
    // Each part of a member has sums of its own, so the result does not depend on which thread ran it.
    const int64_t wanted = threads == 1 ? 1 : 4 * threads / std::max<int64_t>(members, 1);
    const int64_t affordable = kPartialSumBytes / ((2 * components + matrices * dims) * RoundUp(dims, kLanes) * 8);
    parts = std::max<int64_t>(1, std::min({wanted, tiles, affordable}));
  }

  Problem operator[](int64_t member) const {
    const auto at = [&](int array) { return Slice(arrays_[array], member); };
    return {rows, dims, components, axes_, products_, at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }

  int64_t members = 1, rows, dims, components, matrices, tiles, threads, parts;

 private:
  const float* Slice(const In& array, int64_t member) const {
    const auto lengths = array.dimensions();
    int64_t stride = 1, offset = 0;
    for (size_t axis = shape_.size(); axis < lengths.size(); ++axis) stride *= lengths[axis];
    for (size_t axis = shape_.size(); axis-- > 0; member /= shape_[axis], stride *= lengths[axis])
      offset += member % shape_[axis] % lengths[axis] * stride;
    return array.typed_data() + offset;
  }

  const Matrices axes_, products_;
  std::vector<In> arrays_;
  std::vector<int64_t> shape_;
};

ffi::Error Outcome(bool allocated) {
  return allocated ? ffi::Error::Success() : ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
}

// Each row's log2-density; zero for a row without weight.
ffi::Error Densities(ffi::ThreadPool pool, int32_t axes, int32_t products, Out out,
                     ffi::RemainingArgs arguments) {
  const Batch batch(arguments, axes, products, pool.num_threads());
  std::fill_n(out->typed_data(), out->element_count(), 0.f);
  return Outcome(ParallelFor(pool, batch.threads, batch.members * batch.parts, [&](int64_t task) {
    const FlushSubnormals flush;
    const int64_t member = task / batch.parts;
    Tile tile(batch[member]);
    for (int64_t row = task % batch.parts * kTileRows; row < batch.rows; row += batch.parts * kTileRows)
      if (tile.Read(row)) tile.WriteDensities(out->typed_data() + member * batch.rows + row, batch.rows - row);
  }));
}

// Writes a member's sums end to end: log2-likelihood, weight, then any counts, first, second and products.
void WriteTotals(const Sums* parts, const Batch& batch, float* out) {
  const int64_t width = RoundUp(batch.dims, kLanes);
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
        write([&](const Sums& sums) { return (sums.*moment)[k * width + d]; });
  for (int64_t k = 0; k < batch.matrices; ++k)
    for (int64_t i = 0; i < batch.dims; ++i)
      for (int64_t j = 0; j < batch.dims; ++j) {
        const int64_t at = (k * batch.dims + std::max(i, j)) * width + std::min(i, j);
        write([&](const Sums& sums) { return sums.products[at]; });
      }
}

// A result of length 2 asks for the likelihood and the weight alone.
ffi::Error Statistics(ffi::ThreadPool pool, int32_t axes, int32_t products, Out out,
                     ffi::RemainingArgs arguments) {
  const Batch batch(arguments, axes, products, pool.num_threads());
  const int64_t length = out->dimensions().back(), width = RoundUp(batch.dims, kLanes);
  std::vector<Sums> sums(batch.members * batch.parts);
  std::vector<std::atomic<int64_t>> finished(batch.members);
  return Outcome(ParallelFor(pool, batch.threads, sums.size(), [&](int64_t task) {
    const FlushSubnormals flush;
    const int64_t member = task / batch.parts;
    Sums& own = sums[task];
    own.counts.resize(length > 2 ? batch.components : 0);
    own.first.resize(own.counts.size() * width);
    own.second.resize(own.counts.size() * width);
    own.products.resize(batch.matrices * batch.dims * width);
    Tile tile(batch[member]);
    for (int64_t row = task % batch.parts * kTileRows; row < batch.rows; row += batch.parts * kTileRows)
      if (tile.Read(row)) tile.AddSums(own);
    if (++finished[member] < batch.parts) return;
    Sums* const parts = &sums[member * batch.parts];
    WriteTotals(parts, batch, out->typed_data() + member * length);
    std::fill_n(parts, batch.parts, Sums{});
  }));
}

// The rows chosen as seeds. Here every array has all of the batch axes in full.
ffi::Error Seed(ffi::ThreadPool pool, In z, In weights, In draws, ffi::ResultBuffer<ffi::S32> chosen) {
  const int64_t dims = z.dimensions().back(), rows = weights.dimensions().back();
  const int64_t trials = draws.dimensions().back(), seeds = draws.dimensions()[draws.dimensions().size() - 2];
  return Outcome(ParallelFor(pool, pool.num_threads(), weights.element_count() / rows, [&](int64_t member) {
    const FlushSubnormals flush;
    Seeding(z.typed_data() + member * rows * dims, weights.typed_data() + member * rows, rows, dims)
        .Run(draws.typed_data() + member * seeds * trials, seeds, trials, chosen->typed_data() + member * seeds);
  }));
}

auto Signature() {
  auto attributes = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int32_t>("axes").Attr<int32_t>("products");
  return std::move(attributes).Ret<In>().RemainingArgs();
}

XLA_FFI_DEFINE_HANDLER(kDensities, Densities, Signature());
XLA_FFI_DEFINE_HANDLER(kStatistics, Statistics, Signature());
XLA_FFI_DEFINE_HANDLER(
    kSeed, Seed, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Arg<In>().Ret<ffi::Buffer<ffi::S32>>());

PyObject* Handlers(PyObject*, PyObject*) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return PyDict_New();
  const auto capsule = [](XLA_FFI_Handler* handler) {
    return PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr);
  };
  return Py_BuildValue("{sNsNsN}", "jaxgmm_densities", capsule(kDensities), "jaxgmm_statistics",
                       capsule(kStatistics), "jaxgmm_seed", capsule(kSeed));
}

PyMethodDef methods[] = {
    {"handlers", Handlers, METH_NOARGS, "The custom calls that this processor can run, by name."}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", nullptr, 0, methods};

}  // namespace
}  // namespace jaxgmm

PyMODINIT_FUNC PyInit__kernel() { return PyModule_Create(&jaxgmm::definition); }
