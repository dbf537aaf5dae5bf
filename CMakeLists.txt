# Builds the CPU kernel: a module for each instruction set, from one source. If this fails, as it does without a
# compiler, pyproject.toml falls back to a wheel without the kernel.
cmake_minimum_required(VERSION 3.26...4.0)
project(jaxgmm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(KERNEL jaxgmm/core/kernel)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(SKBUILD_SABI_VERSION)  # free-threaded Python has no stable ABI
  set(ABI USE_SABI ${SKBUILD_SABI_VERSION})
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
add_library(custom_call OBJECT ${KERNEL}/custom_call.cc)
target_include_directories(custom_call SYSTEM PRIVATE "${JAXLIB}/include")
target_compile_options(custom_call PRIVATE -O1)

# Only jobs.cc gets the set's flags. Separate modules keep one set's copy of an inline function from another's.
function(add_kernel name)
  python_add_library(_${name} MODULE ${ABI} WITH_SOABI ${KERNEL}/module.cc)
  target_compile_definitions(_${name} PRIVATE FOR_${name} INIT_FUNCTION=PyInit__${name})
  add_library(${name} OBJECT ${KERNEL}/jobs.cc)
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})
  target_link_libraries(_${name} PRIVATE custom_call ${name} Threads::Threads)
  install(TARGETS _${name} DESTINATION jaxgmm/runtime)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
  add_kernel(avx2 -mavx2 -mfma -mtune=haswell)
  add_kernel(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mtune=skylake-avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernel(neon)
else()
  message(FATAL_ERROR "There is no kernel for ${CMAKE_SYSTEM_PROCESSOR}")
endif()
