# Kiln as PyTorch's convolution kernels. It needs neither PyTorch's headers nor its libraries.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(kiln_pytorch STATIC ${sources})
kiln_configure_target(kiln_pytorch)
target_include_directories(kiln_pytorch PUBLIC ..)
target_link_libraries(kiln_pytorch PRIVATE kiln spdlog::spdlog nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
