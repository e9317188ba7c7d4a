cmake_minimum_required(VERSION 3.18)

if(NOT CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR
    "pipe runs on Linux and WSL2 only. On Windows, run `wsl --install` and install pipe inside it. "
    "On macOS, use a Linux virtual machine or container.")
endif()

project(pipe LANGUAGES CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "pipe needs GCC 11 or later. Install one and name it, as in CXX=g++-12.")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS pipe/native/*.cpp)
# These take longest, so they start first and leave no core idle at the end.
file(GLOB slowest pipe/native/quants/k_types.cpp pipe/native/matmul/gemm.cpp)
list(PREPEND sources ${slowest})
# The bindings only pass calls on, and optimizing their templates takes long.
file(GLOB bindings pipe/native/bindings/*.cpp)
set_source_files_properties(${bindings} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

# The same sources make one module per instruction set; pipe/native/loader.py picks one at run time.
function(add_kernels name)
  set(module _kernels_${name})
  nanobind_add_module(${module} NOMINSIZE NB_DOMAIN pipe_${name} ${sources})
  target_compile_definitions(${module} PRIVATE PIPE_MODULE=${module})
  target_include_directories(${module} PRIVATE pipe/native)
  # Without contraction, rounding is what the source says, wherever a function is inlined.
  target_compile_options(${module} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wno-psabi ${ARGN})
  target_precompile_headers(${module} PRIVATE <algorithm> <atomic> <chrono> <cmath> <functional> <mutex>
    <optional> <ranges> <span> <stdexcept> <string> <thread> <vector> pipe/native/simd/simd.h)
  install(TARGETS ${module} LIBRARY DESTINATION pipe/native)
endfunction()

set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(avx512_vnni ${avx512} -mavx512vnni)

set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512 avx512_vnni)
endif()
file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
if(features MATCHES "avx2" AND features MATCHES "fma" AND features MATCHES "f16c")
  set(has_avx2 ON)
endif()
# The tests name a folder with an immintrin.h in plain C++, so that any processor can run the AVX-512 kernels.
if(EMULATED_INTRINSICS)
  set(emulated_avx512 -O1 -I${EMULATED_INTRINSICS} -D__AVX512BW__)
  if(has_avx2)
    list(APPEND emulated_avx512 ${avx2})
  endif()
  set(emulated_avx512_vnni ${emulated_avx512} -D__AVX512VNNI__)
  if(features MATCHES "avx512bw")
    set(emulated_avx512 ${avx512} -O1)  # the real instructions build and run faster
  endif()
  set(instruction_sets emulated_avx512 emulated_avx512_vnni)
# A checkout needs only the kernels that its own processor would run, and those build in half the time.
elseif(SKBUILD_STATE STREQUAL "editable")
  if(has_avx2)
    set(portable -O1)  # here they are only checked, and -O3 takes the longest over them
  endif()
  if(NOT features MATCHES "avx512bw")
    list(REMOVE_ITEM instruction_sets avx512 avx512_vnni)
  elseif(features MATCHES "avx512_vnni")
    list(REMOVE_ITEM instruction_sets avx512)
  else()
    list(REMOVE_ITEM instruction_sets avx512_vnni)
  endif()
endif()
foreach(name IN LISTS instruction_sets)
  add_kernels(${name} ${${name}})
endforeach()

if(SKBUILD_STATE STREQUAL "wheel")
  install(FILES actors/cluster/shipped_site.py DESTINATION ${SKBUILD_DATA_DIR} RENAME sitecustomize.py)
endif()
