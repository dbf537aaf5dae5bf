// Answers requests on standard input, for a build of the kernel that cannot be loaded into Python here.
// A request is its job, axes, products, threads, item size and number of arrays; then the result's shape and
// size in bytes; then each array's shape and content. The answer is the result's content.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "request.h"

static void Read(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

static int64_t Number() {
  int64_t number;
  Read(&number, sizeof number);
  return number;
}

// Each array has memory of its own, of the exact size, so that a sanitiser sees any access beyond it.
static jaxgmm::Array Allocate(int64_t& bytes) {
  std::vector<int64_t> shape(Number());
  for (int64_t& length : shape) length = Number();
  return {std::malloc(bytes = Number()), shape};
}

int main() {
  using namespace jaxgmm;
  while (true) {
    const int64_t job = Number(), axes = Number(), products = Number(), threads = Number(), item = Number(),
                  count = Number();
    int64_t out_bytes, bytes;
    Request request{Job(job), Matrices(axes), Matrices(products), item == sizeof(float), Allocate(out_bytes),
                    {}};
    for (int64_t i = 0; i < count; ++i) {
      request.arrays.push_back(Allocate(bytes));
      Read(request.arrays.back().data, bytes);
    }
    if (!Run(request, {threads, [](std::function<void()> work) { std::thread(work).detach(); }})) return 1;
    std::fwrite(request.out.data, 1, out_bytes, stdout), std::fflush(stdout);
    std::free(request.out.data);
    for (const Array& array : request.arrays) std::free(array.data);
  }
}
