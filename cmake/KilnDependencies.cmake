find_package(Threads REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

# Only headers: libcuda and NVRTC are opened at run time.
find_path(KILN_CUDA_INCLUDE_DIR cuda.h REQUIRED
  HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES include nvidia/cu13/include)
find_path(KILN_NVRTC_INCLUDE_DIR nvrtc.h REQUIRED HINTS ${KILN_CUDA_INCLUDE_DIR})

add_library(kiln_dependencies INTERFACE)
target_include_directories(kiln_dependencies SYSTEM INTERFACE ${KILN_CUDA_INCLUDE_DIR}
                                                              ${KILN_NVRTC_INCLUDE_DIR})
target_link_libraries(kiln_dependencies INTERFACE spdlog::spdlog nlohmann_json::nlohmann_json
                                                  OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS})
