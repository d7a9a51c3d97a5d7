if(TARGET kiln_tools)
  kiln_add_test(reference_test SOURCES *.cpp LIBRARIES kiln_tools)
endif()
