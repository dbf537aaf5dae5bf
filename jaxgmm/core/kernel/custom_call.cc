// The kernel's door for compiled code: an XLA custom call.
#include "request.h"
#include "xla/ffi/api/ffi.h"

namespace jaxgmm {
namespace {

namespace ffi = xla::ffi;

Array FromXla(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), {buffer.dimensions().begin(), buffer.dimensions().end()}};
}

ffi::Error CustomCall(ffi::ThreadPool pool, int32_t job, int32_t axes, int32_t products,
                      ffi::Result<ffi::AnyBuffer> out, ffi::RemainingArgs arguments) {
  const bool single = arguments.get<ffi::AnyBuffer>(0)->element_type() == ffi::F32;
  Request request{Job(job), Matrices(axes), Matrices(products), single, FromXla(*out), {}};
  for (size_t i = 0; i < arguments.size(); ++i)
    request.arrays.push_back(FromXla(*arguments.get<ffi::AnyBuffer>(i)));
  const auto start = [&pool](std::function<void()> work) { pool.Schedule([work] { work(); }); };
  const bool allocated = Run(request, {std::min<int64_t>(pool.num_threads(), thread_limit), start});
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

}  // namespace

void* CustomCallHandler() { return reinterpret_cast<void*>(+kCustomCall); }

}  // namespace jaxgmm
