# Builds the kernel for this machine's instruction set, or for several. library.py loads the best.
cmake_minimum_required(VERSION 3.18)
project(ctmc_jax_kernel LANGUAGES CXX)

option(CTMC_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernel needs g++ or clang++, on Linux or macOS.")
endif()
if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
    OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(XLA_INCLUDE_DIR "${JAXLIB_DIR}/include")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)
include_directories(.)
add_compile_options(-O2 -ffp-contract=fast -Wall -Wextra -Wno-psabi)
# A mask is a bool or a vector, so & serves both. g++ 12 warns of its own intrinsics.
add_compile_options($<IF:$<CXX_COMPILER_ID:GNU>,-Wno-maybe-uninitialized,-Wno-bitwise-instead-of-logical>)
if(CTMC_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(binding OBJECT ffi/handlers.cc ffi/checks.cc batch/threads.cc batch/interrupts.cc
            sparse/fronts_analysis.cc sparse/fronts_tree.cc sparse/underflow.cc)
target_include_directories(binding SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_compile_options(binding PRIVATE -ftree-vectorize)

# g++ unrolls the loops of `with_known` only if it is asked.
set_source_files_properties(routines/float_lanes.cc PROPERTIES COMPILE_OPTIONS
                            $<$<CXX_COMPILER_ID:GNU>:-fpeel-loops>)

# A library each, so that the linker cannot mix up their copies of an inline function.
function(add_kernel name)
  # The slowest to compile go first, so that the cores end together.
  add_library(${name} MODULE sparse/routines.cc routines/wide.cc routines/float_lanes.cc
              routines/double.cc routines/wide_lanes.cc routines/float.cc routines/double_lanes.cc
              sparse/fronts.cc routines/solve.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE binding Threads::Threads)
  set_target_properties(${name} PROPERTIES PREFIX "kernel-" SUFFIX ".so")
  install(TARGETS ${name} DESTINATION ctmc_jax_kernel)
endfunction()

set(known portable)
set(host portable)
set(avx2_flags -mavx2 -mfma)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND known avx2 avx512)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
                  OUTPUT_VARIABLE macros ERROR_QUIET)
  if(macros MATCHES "__AVX512VL__" AND macros MATCHES "__AVX512BW__")
    set(host avx512)
  elseif(macros MATCHES "__AVX2__" AND macros MATCHES "__FMA__")
    set(host avx2)
  endif()
endif()

set(wanted "$ENV{CTMC_JAX_BUILD_VECTORS}")
if(NOT wanted)
  set(wanted ${host})
elseif(wanted STREQUAL "all")
  set(wanted ${known})
elseif(NOT wanted IN_LIST known)
  message(FATAL_ERROR "CTMC_JAX_BUILD_VECTORS is '${wanted}'. Use all, or one of: ${known}")
endif()
foreach(name IN LISTS wanted)
  add_kernel(${name} ${${name}_flags})
endforeach()
