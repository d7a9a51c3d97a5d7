if(TARGET kiln_tools)
  # Apart, because the first forks its workers and so must never start the driver itself.
  kiln_add_test(conv_random_gpu_test GPU SOURCES suite.cpp random_case.cpp each_part.cpp
                random_test.cpp quantized_test.cpp
                arrangements_test.cpp parts_test.cpp sweep_test.cpp edges_test.cpp windows_test.cpp
                rewrites_test.cpp gradients_test.cpp LIBRARIES kiln_tools)
  kiln_add_test(conv_api_gpu_test GPU SOURCES api_test.cpp context_test.cpp deployment_test.cpp
                parts_api_test.cpp quantized_api_test.cpp LIBRARIES kiln_tools test_helpers)
endif()
