kiln_add_test(kernels_test SOURCES gather_test.cpp selection_test.cpp candidates_test.cpp
              layer_kinds_test.cpp compile_test.cpp)
kiln_add_test(plan_test SOURCES plan_test.cpp find_test.cpp partition_test.cpp ptx_test.cpp
              LIBRARIES kiln_fake_driver)
kiln_add_test(find_gpu_test GPU SOURCES find_check_test.cpp)
kiln_add_test(background_test SOURCES background_test.cpp LIBRARIES kiln_fake_driver)
