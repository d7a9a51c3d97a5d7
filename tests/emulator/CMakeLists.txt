# Under a sanitizer the emulator would take too long, and check only itself.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize OR NOT TARGET kiln_tools)
  return()
endif()
find_library(KILN_NVRTC_LIBRARY NAMES libnvrtc.so.13 libnvrtc.so.12
             HINTS ${KILN_NVRTC_INCLUDE_DIR}/.. PATH_SUFFIXES lib64 lib)
if(NOT KILN_NVRTC_LIBRARY)
  message(STATUS "Leaving out the emulator, since there is no NVRTC beside nvrtc.h")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp ops/*.cpp)
add_library(kiln_emulator STATIC ${sources})
kiln_configure_target(kiln_emulator)
kiln_merge_folders(kiln_emulator)
target_include_directories(kiln_emulator PUBLIC .. ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(kiln_emulator PUBLIC kiln_dependencies)
# Its speed comes from vectorised loops over the lanes. Kernels say for themselves what is fused.
target_compile_options(kiln_emulator PRIVATE -O2 -march=native -ftree-vectorize -ffp-contract=off)
# Its 64-byte vectors never leave a file, so it is no matter how a CPU without them passes them.
target_compile_options(kiln_emulator PRIVATE -Wno-psabi)

add_library(kiln_emulated_driver SHARED hooks/driver.cpp)
kiln_configure_fake_driver(kiln_emulated_driver)
target_link_libraries(kiln_emulated_driver PRIVATE kiln_emulator)

add_library(nvrtc_to_ptx MODULE hooks/nvrtc.cpp)
kiln_configure_target(nvrtc_to_ptx)
target_compile_definitions(nvrtc_to_ptx PRIVATE KILN_REAL_NVRTC="${KILN_NVRTC_LIBRARY}")
target_link_libraries(nvrtc_to_ptx PRIVATE kiln_dependencies ${KILN_NVRTC_LIBRARY})
set_target_properties(nvrtc_to_ptx PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

configure_file(emulate.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulate @ONLY)
add_custom_target(emulate DEPENDS kiln_emulated_driver nvrtc_to_ptx)

kiln_add_test(emulator_test EMULATED SOURCES tests/*.cpp LIBRARIES kiln_emulator)

# Makes each test of a GPU program that `filter` lets through a test on the emulator too. Further
# arguments are settings. With so few SMs, even small problems take persistent kernels round their
# loops.
function(kiln_emulate_tests target prefix filter)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.${prefix}cmake)
  file(GENERATE OUTPUT ${script} CONTENT "
    include([[${CMAKE_CURRENT_SOURCE_DIR}/discover.cmake]])
    discover_emulated([[${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulate]] [[$<TARGET_FILE:${target}>]]
                      [[${PROJECT_SOURCE_DIR}]] ${prefix} ${filter} KILN_FAKE_SMS=4 ${ARGN})")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

# A new test is emulated unless it is named here as too large.
kiln_emulate_tests(conv_random_gpu_test emulated.
  -*.RandomProblems*:*.SmallProblems:*.AwkwardProblems:*.HugeProblems:*.SumsOf8192Ones:*AtFullSize
  KILN_TEST_SWEEP=60)
kiln_emulate_tests(conv_random_gpu_test emulated.sm_80. *.EachAlgorithmInEachPass
                   KILN_FAKE_ARCH=sm_80 KILN_TEST_EACH=1)
# Its candidates depend on the estimates, and so on the number of SMs.
kiln_emulate_tests(conv_random_gpu_test emulated.h100. *.RewritesNest KILN_FAKE_SMS=132)
kiln_emulate_tests(conv_api_gpu_test emulated. ConvDeployment.*:ConvParts*:ConvQuantized*)
kiln_emulate_tests(find_gpu_test emulated. -*AtFullSize*)
kiln_emulate_tests(compiler_gpu_test emulated. StandardHeaders.*)

add_test(NAME emulated.Examples.DecoderBlock
         COMMAND ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/emulate $<TARGET_FILE:decoder_block>)
set_tests_properties(emulated.Examples.DecoderBlock PROPERTIES
  LABELS emulated PASS_REGULAR_EXPRESSION "Every output is within")
