file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(kiln_kernels OBJECT ${sources})
kiln_configure_target(kiln_kernels)
# The runtime's private headers are deliberately out of reach.
target_include_directories(kiln_kernels PUBLIC include ../runtime/include PRIVATE .)
target_link_libraries(kiln_kernels PRIVATE spdlog::spdlog)
