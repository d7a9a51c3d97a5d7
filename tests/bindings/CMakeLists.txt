kiln_add_test(c_test SOURCES c_test.cpp c_conv_test.cpp LIBRARIES kiln_c kiln_fake_driver)

find_package(Python3 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME CInterface.SymbolsAndLayoutsAreThoseOnRecord
           COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/abi.py $<TARGET_FILE:kiln>
                   ${CMAKE_CXX_COMPILER})
endif()

if(KILN_BUILD_PYTHON)
  add_library(kiln_probe MODULE probe.cpp)
  kiln_configure_target(kiln_probe)
  target_link_libraries(kiln_probe PRIVATE kiln kiln_fake_driver spdlog::spdlog)

  find_package(Python REQUIRED COMPONENTS Interpreter)
  # Each folder is a process of its own, since a process has one driver.
  function(add_python_test folder label)
    add_test(NAME Python.${folder} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
             COMMAND ${Python_EXECUTABLE} -m pytest -q tests/bindings/python/${folder})
    set_tests_properties(Python.${folder} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77
      ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;KILN_PROBE=$<TARGET_FILE:kiln_probe>")
  endfunction()
  add_python_test(host python)
  add_python_test(gpu gpu)
  add_python_test(pytorch gpu)
endif()
