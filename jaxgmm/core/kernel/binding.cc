// The kernel's two doors: an XLA custom call, and a Python function of NumPy arrays.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <deque>
#include <system_error>

#include "jobs.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgmm {
namespace {

namespace ffi = xla::ffi;

constexpr double kWorkToWake = 4e5, kWorkToStart = 2e6;

Array FromXla(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), {buffer.dimensions().begin(), buffer.dimensions().end()}};
}

ffi::Error CustomCall(ffi::ThreadPool pool, int32_t job, int32_t axes, int32_t products,
                      ffi::Result<ffi::AnyBuffer> out, ffi::RemainingArgs arguments) {
  const bool single = arguments.get<ffi::AnyBuffer>(0)->element_type() == ffi::F32;
  Request request{Job(job), Matrices(axes), Matrices(products), single, FromXla(*out), {}};
  for (size_t i = 0; i < arguments.size(); ++i) request.arrays.push_back(FromXla(*arguments.get<ffi::AnyBuffer>(i)));
  const auto start = [&pool](std::function<void()> work) { pool.Schedule([work] { work(); }); };
  const bool allocated = Run(request, {pool.num_threads(), kWorkToWake, start});
  return allocated ? ffi::Error::Success() : ffi::Error(ffi::ErrorCode::kResourceExhausted, "out of memory");
}

XLA_FFI_DEFINE_HANDLER(kCustomCall, CustomCall,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<int32_t>("job")
                           .Attr<int32_t>("axes")
                           .Attr<int32_t>("products")
                           .Ret<ffi::AnyBuffer>()
                           .RemainingArgs());

PyObject* Handler(PyObject*, PyObject*) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) Py_RETURN_NONE;
  return PyCapsule_New(reinterpret_cast<void*>(+kCustomCall), nullptr, nullptr);
}

// Holds Python objects' memory for as long as it lives.
class Views {
 public:
  ~Views() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  bool Take(PyObject* object, int flags, Array& array) {
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(object, &view, PyBUF_C_CONTIGUOUS | flags) != 0) return views_.pop_back(), false;
    array = {view.buf, {view.shape, view.shape + view.ndim}};
    return true;
  }

  bool LastIsSingle() const { return views_.back().itemsize == sizeof(float); }

 private:
  std::deque<Py_buffer> views_;
};

// Threads last for one call, so a forked process needs nothing of its parent's.
PyObject* RunOnArrays(PyObject*, PyObject* arguments) {
  int job, axes, products, threads;
  PyObject *out, *arrays;
  if (!PyArg_ParseTuple(arguments, "iiiiOO!", &job, &axes, &products, &threads, &out, &PyList_Type, &arrays))
    return nullptr;
  Views views;
  Request request{Job(job), Matrices(axes), Matrices(products), true, {}, std::vector<Array>(PyList_Size(arrays))};
  if (!views.Take(out, PyBUF_WRITABLE, request.out)) return nullptr;
  for (size_t i = 0; i < request.arrays.size(); ++i)
    if (!views.Take(PyList_GetItem(arrays, i), 0, request.arrays[i])) return nullptr;
  request.single = views.LastIsSingle();
  const auto start = [](std::function<void()> work) {
    try {
      std::thread(std::move(work)).detach();
    } catch (const std::system_error&) {  // the caller does that share too
    }
  };
  bool allocated = false;
  Py_BEGIN_ALLOW_THREADS;
  try {
    allocated = Run(request, {threads, kWorkToStart, start});
  } catch (const std::bad_alloc&) {
  }
  Py_END_ALLOW_THREADS;
  if (!allocated) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"handler", Handler, METH_NOARGS, "The XLA custom call; None if this processor cannot run the kernel."},
    {"run", RunOnArrays, METH_VARARGS, "run(job, axes, products, threads, out, arrays). It trusts their shapes."},
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", nullptr, 0, methods};

}  // namespace
}  // namespace jaxgmm

PyMODINIT_FUNC PyInit__kernel() { return PyModule_Create(&jaxgmm::definition); }
