execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The build tree's python/ holds the package as it is installed, for PYTHONPATH.
set(package ${PROJECT_BINARY_DIR}/python/kiln)

# torch.compile finds the backend through an entry point, so the build tree has pyproject.toml's.
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml backend REGEX ":backend\"$")
string(REPLACE "\"" "" backend "${backend}")
set(metadata ${PROJECT_BINARY_DIR}/python/kiln_cuda.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: kiln-cuda\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\n${backend}\n")

add_subdirectory(../pytorch pytorch)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(kiln_python STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
kiln_configure_target(kiln_python)
kiln_merge_folders(kiln_python)
target_link_libraries(kiln_python PRIVATE kiln kiln_pytorch spdlog::spdlog)
# Templates of fmt and the standard library would otherwise be shared with PyTorch's copies.
target_link_options(kiln_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(kiln_python PROPERTIES
  OUTPUT_NAME _kiln LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kiln
     kiln/*.py kiln/*.pyi kiln/py.typed)
foreach(module ${modules})
  add_custom_command(OUTPUT ${package}/${module} DEPENDS kiln/${module}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/kiln/${module} ${package}/${module})
endforeach()
list(TRANSFORM modules PREPEND ${package}/)
add_custom_target(kiln_python_package ALL DEPENDS ${modules})
add_dependencies(kiln_python_package kiln_python)

# The wheel's compiled files. It can hold no links, so the library goes in under its soname alone.
set(wheel_only COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS kiln_python LIBRARY DESTINATION kiln ${wheel_only})
install(PROGRAMS $<TARGET_FILE:kiln> DESTINATION kiln/lib RENAME $<TARGET_SONAME_FILE_NAME:kiln>
        ${wheel_only})
if(TARGET kiln_cli)
  add_dependencies(kiln_python_package kiln_cli)
  install(TARGETS kiln_cli RUNTIME DESTINATION kiln/bin ${wheel_only})
endif()
if(KILN_WHEEL_LICENSES)
  install(DIRECTORY ${KILN_WHEEL_LICENSES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses ${wheel_only}
          PATTERN made_by EXCLUDE)
endif()
