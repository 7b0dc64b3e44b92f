# Builds one extension: dudley_fast._cpu, or with -DDUDLEY_MODULE=_C the CUDA one. setup.py runs this.
cmake_minimum_required(VERSION 3.24)

set(CHOSEN_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}")
project(dudley_fast LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

if(DUDLEY_MODULE STREQUAL "_C")
  enable_language(CUDA)
  if(NOT CHOSEN_ARCHITECTURES)
    # The PTX of the last one serves later GPUs.
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100-real 120)
    else()
      set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)
    endif()
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  # Static, so that the module imports on a machine with no CUDA libraries.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

  pybind11_add_module(_C NO_EXTRAS csrc/cuda/bindings.cpp csrc/cuda/launch.cu)
  target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo --threads=0>)
  return()
endif()

pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/bindings.cpp csrc/cpu/head.cpp csrc/cpu/pages.cpp)

# Only GNU OpenMP is shared with torch. A second runtime beside torch's can abort the process.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP COMPONENTS CXX)
endif()

function(use_threads target)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
endfunction()

function(add_kernels name lanes)
  add_library(${name} OBJECT)
  foreach(source kernels norms resample modulate demodulate curves frames)
    target_sources(${name} PRIVATE csrc/cpu/${source}.cpp)
  endforeach()
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE DUDLEY_KERNELS=${name}_kernels DUDLEY_LANES=${lanes})
  target_compile_definitions(${name} PRIVATE DUDLEY_NORMS=${name}_norms)
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  use_threads(${name})
  target_sources(_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

use_threads(_cpu)
add_kernels(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE DUDLEY_X86)
  add_kernels(avx2 8 -mavx2 -mfma)
  add_kernels(avx512 16 -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
