# Builds dudley_fast._C. setup.py runs this when it finds nvcc.
cmake_minimum_required(VERSION 3.24)

set(CHOSEN_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}")
project(dudley_fast LANGUAGES CXX CUDA)

if(NOT CHOSEN_ARCHITECTURES)
  # The PTX of the last one serves later GPUs.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90-real 100-real 120)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)
  endif()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
# Static, so that the module imports on a machine with no CUDA libraries.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp csrc/launch.cu)
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo --threads=0>)
