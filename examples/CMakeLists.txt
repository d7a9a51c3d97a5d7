# Builds within Kiln's tree, or alone against an installed Kiln.
cmake_minimum_required(VERSION 3.25)
project(kiln_examples LANGUAGES CXX)

if(NOT TARGET kiln::kiln)
  find_package(kiln REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE kiln::kiln)
endforeach()
