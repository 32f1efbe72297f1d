# Builds the fuzzer, with clang++. .ci/run shows how to run it.
cmake_minimum_required(VERSION 3.18)
project(ctmc_jax_fuzzer LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

file(GLOB sources CONFIGURE_DEPENDS ../*/*.cc)
list(FILTER sources EXCLUDE REGEX "handlers.cc$")
add_executable(fuzz ${sources})
target_include_directories(fuzz PRIVATE ..)
# Optimising the instrumented routines would take longer than a short run does.
target_compile_options(fuzz PRIVATE -O0 -g1 -w -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_definitions(fuzz PRIVATE __SANITIZE_ADDRESS__)  # as g++ does, for scratch.h
target_link_options(fuzz PRIVATE -fsanitize=address,undefined,fuzzer)
# The checks alone guide the search, since the routines branch on their values more than their plan.
set_source_files_properties(../ffi/checks.cc PROPERTIES COMPILE_OPTIONS "-O1;-fsanitize=fuzzer-no-link")
