# A libcuda.so.1 of our own. A test that links it finds it loaded when Kiln opens the driver, and a
# child process finds it through LD_LIBRARY_PATH. It stays out of lib/, where nothing else should.
file(GLOB sources CONFIGURE_DEPENDS fake/*.cpp)
add_library(kiln_fake_driver SHARED ${sources})
kiln_configure_target(kiln_fake_driver)
target_compile_options(kiln_fake_driver PRIVATE -O1)
target_include_directories(kiln_fake_driver PUBLIC ..)
target_link_libraries(kiln_fake_driver PRIVATE kiln_internal)
# RPATH, unlike RUNPATH, wins over a real driver on LD_LIBRARY_PATH.
target_link_options(kiln_fake_driver PRIVATE LINKER:--exclude-libs,ALL
                                     INTERFACE LINKER:--disable-new-dtags)
set_target_properties(kiln_fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
