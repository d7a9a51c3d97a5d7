# The tests in shared/ hold on any driver, and run against both the fake and the real one.
file(GLOB sources CONFIGURE_DEPENDS shared/*.cpp)
add_library(runtime_shared_tests OBJECT ${sources})
kiln_configure_target(runtime_shared_tests)
target_compile_options(runtime_shared_tests PRIVATE -O0)
target_include_directories(runtime_shared_tests PRIVATE ..)
target_link_libraries(runtime_shared_tests PRIVATE kiln_internal GTest::gtest)

kiln_add_test(runtime_test SOURCES host/*.cpp LIBRARIES runtime_shared_tests kiln_fake_driver)
kiln_add_test(runtime_gpu_test GPU SOURCES gpu/*.cpp LIBRARIES runtime_shared_tests)
