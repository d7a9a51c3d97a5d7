# Each NAME.cpp here is a program, build/bin/bench_NAME.
find_package(benchmark REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  kiln_configure_target(bench_${name})
  target_link_libraries(bench_${name} PRIVATE kiln_tools benchmark::benchmark)
endforeach()
