# kiln_add_pack(NAME PACK folder ARCHS arch... [OUTPUT folder] [EMBED target])
#
# Adds the target NAME, which builds the pack in `folder` into OUTPUT (NAME.kpack in the current
# build folder). With EMBED, `target` can include "NAME.h" and call `kiln::KernelPack NAME()`.
function(kiln_add_pack name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PACK;OUTPUT;EMBED" "ARCHS")
  if(NOT arg_PACK OR NOT arg_ARCHS OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR
      "usage: kiln_add_pack(NAME PACK folder ARCHS arch... [OUTPUT folder] [EMBED target])")
  endif()
  set(clear)
  if(NOT arg_OUTPUT)
    set(arg_OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/${name}.kpack")
    # This folder is the build's own, so even a damaged pack there may go.
    set(clear COMMAND "${CMAKE_COMMAND}" -E rm -rf "${arg_OUTPUT}")
  endif()
  cmake_path(ABSOLUTE_PATH arg_PACK NORMALIZE)
  cmake_path(ABSOLUTE_PATH arg_OUTPUT BASE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" NORMALIZE)
  list(JOIN arg_ARCHS "," archs)
  file(GLOB_RECURSE inputs CONFIGURE_DEPENDS "${arg_PACK}/*")

  # A stamp is the output, since cleaning would remove pack.json and leave images that no manifest
  # accounts for, which `kiln pack build` refuses to replace.
  set(generated "${CMAKE_CURRENT_BINARY_DIR}/${name}.generated")
  set(outputs "${generated}/stamp")
  set(embed)
  if(arg_EMBED)
    if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
      message(FATAL_ERROR "kiln_add_pack: '${name}' names a function, so it must be an identifier")
    endif()
    file(CONFIGURE OUTPUT "${generated}/${name}.h"
         CONTENT "#pragma once\n\n#include <kiln/pack.h>\n\nkiln::KernelPack ${name}();\n")
    list(APPEND outputs "${generated}/${name}.cpp")
    set(embed COMMAND "${CMAKE_COMMAND}" "-DNAME=${name}" "-DPACK=${arg_OUTPUT}"
                      "-DOUTPUT=${generated}/${name}.cpp"
                      -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/KilnEmbedPack.cmake")
  endif()
  file(MAKE_DIRECTORY "${generated}")
  add_custom_command(OUTPUT ${outputs}
    ${clear}
    COMMAND kiln::cli pack build "${arg_PACK}" --arch "${archs}" -o "${arg_OUTPUT}"
    ${embed}
    COMMAND "${CMAKE_COMMAND}" -E touch "${generated}/stamp"
    DEPENDS kiln::cli ${inputs}
    COMMENT "Building the kernel pack ${name}"
    VERBATIM)
  add_custom_target(${name} ALL DEPENDS ${outputs})

  if(arg_EMBED)
    add_dependencies(${arg_EMBED} ${name})
    target_sources(${arg_EMBED} PRIVATE "${generated}/${name}.cpp")
    target_include_directories(${arg_EMBED} PRIVATE "${generated}")
  endif()
endfunction()
