# Builds within Kiln's tree, or alone against an installed Kiln.
cmake_minimum_required(VERSION 3.25)
project(kiln_examples LANGUAGES C CXX)

if(NOT TARGET kiln::kiln)
  find_package(kiln REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE kiln::kiln)
endforeach()

find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart_static)
  add_executable(cuda_runtime cuda_runtime/cuda_runtime.cpp)
  target_link_libraries(cuda_runtime PRIVATE kiln::kiln CUDA::cudart_static)
endif()
