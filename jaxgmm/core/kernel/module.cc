// The Python module of one instruction set. This file is built without that set's flags, so that any
// processor can import it and ask whether it may go on.
#include <Python.h>

#include <deque>

#include "pool.h"
#include "request.h"

namespace jaxgmm {

void* CustomCallHandler();

std::atomic<int> thread_limit{1};

namespace {

// The checks include the operating system's support for the registers.
PyObject* Supported(PyObject*, PyObject*) {
  bool supported = true;  // NEON is part of every 64-bit Arm
#if defined(FOR_avx2) || defined(FOR_avx512)
  supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
#ifdef FOR_avx512
  supported = supported && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#endif
  return PyBool_FromLong(supported);
}

PyObject* Handler(PyObject*, PyObject*) { return PyCapsule_New(CustomCallHandler(), nullptr, nullptr); }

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

PyObject* RunOnArrays(PyObject*, PyObject* arguments) {
  int job, axes, products, threads;
  PyObject *out, *arrays;
  if (!PyArg_ParseTuple(arguments, "iiiiOO!", &job, &axes, &products, &threads, &out, &PyList_Type, &arrays))
    return nullptr;
  Views views;
  Request request{
      Job(job), Matrices(axes), Matrices(products), true, {}, std::vector<Array>(PyList_Size(arrays))};
  if (!views.Take(out, PyBUF_WRITABLE, request.out)) return nullptr;
  for (size_t i = 0; i < request.arrays.size(); ++i)
    if (!views.Take(PyList_GetItem(arrays, i), 0, request.arrays[i])) return nullptr;
  request.single = views.LastIsSingle();
  const auto start = [threads](std::function<void()> work) {
    Pool::OfThisProcess().Start(std::move(work), threads - 1);
  };
  bool allocated;
  Py_BEGIN_ALLOW_THREADS;
  allocated = Run(request, {threads, start});
  Py_END_ALLOW_THREADS;
  if (!allocated) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyObject* ThreefryOnArray(PyObject*, PyObject* arguments) {
  unsigned int key0, key1;
  unsigned long long first;
  PyObject* out;
  if (!PyArg_ParseTuple(arguments, "IIKO", &key0, &key1, &first, &out)) return nullptr;
  Views views;
  Array words;
  if (!views.Take(out, PyBUF_WRITABLE, words)) return nullptr;
  Threefry(key0, key1, first, words.shape[0], static_cast<uint32_t*>(words.data));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"supported", Supported, METH_NOARGS,
                          "Whether this processor has the instructions. If not, call nothing else."},
                         {"handler", Handler, METH_NOARGS, "The XLA custom call."},
                         {"run", RunOnArrays, METH_VARARGS,
                          "run(job, axes, products, threads, out, arrays). It trusts their shapes."},
                         {"threefry", ThreefryOnArray, METH_VARARGS,
                          "threefry(key0, key1, first, out), for (count, 2) uint32."},
                         {}};
PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernel", nullptr, 0, methods, slots};

}  // namespace
}  // namespace jaxgmm

// threadpoolctl finds a library by its symbols, and calls them through ctypes.
extern "C" {
[[gnu::visibility("default")]] int jaxgmm_thread_limit() { return jaxgmm::thread_limit; }
[[gnu::visibility("default")]] void jaxgmm_set_thread_limit(int limit) {
  jaxgmm::thread_limit = std::max(1, limit);
}
}

PyMODINIT_FUNC INIT_FUNCTION() { return PyModuleDef_Init(&jaxgmm::definition); }
