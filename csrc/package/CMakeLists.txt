# What an installer runs. It builds the kernel as a project of its own, so that if that fails, the
# package installs with the log in the kernel's place, and library.py can give the cause.
cmake_minimum_required(VERSION 3.18)
project(ctmc_jax_package LANGUAGES NONE)

set(build "${CMAKE_BINARY_DIR}/kernel")
set(built "${CMAKE_BINARY_DIR}/built")
file(REMOVE_RECURSE "${built}")
separate_arguments(users_arguments NATIVE_COMMAND "$ENV{CMAKE_ARGS}")

macro(run_cmake)
  if(NOT failed)
    execute_process(COMMAND "${CMAKE_COMMAND}" ${ARGN} RESULT_VARIABLE failed
                    OUTPUT_VARIABLE output ERROR_VARIABLE output)
    message("${output}")
    string(APPEND log "${output}")
  endif()
endmacro()

run_cmake(-S "${CMAKE_SOURCE_DIR}/.." -B "${build}" -G "${CMAKE_GENERATOR}"
          "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" "-DPython_EXECUTABLE=${Python_EXECUTABLE}"
          ${users_arguments})
run_cmake(--build "${build}")
run_cmake(--install "${build}" --prefix "${built}" --strip)
if(failed)
  file(WRITE "${built}/ctmc_jax_kernel/failed-build.log" "${log}")
endif()
install(DIRECTORY "${built}/ctmc_jax_kernel" DESTINATION . USE_SOURCE_PERMISSIONS)
