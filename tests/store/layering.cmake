# Fails if a file under ROOT/kernels includes a header of ROOT/runtime that isn't public. So whatever
# the convolutions can do, a user's kernels can too.
cmake_minimum_required(VERSION 3.25)

file(GLOB_RECURSE sources "${ROOT}/kernels/*.cpp" "${ROOT}/kernels/*.h" "${ROOT}/kernels/*.cuh")
if(NOT sources)
  message(FATAL_ERROR "there are no sources under ${ROOT}/kernels")
endif()
foreach(source IN LISTS sources)
  file(STRINGS "${source}" includes REGEX "^[ \t]*#[ \t]*include")
  foreach(line IN LISTS includes)
    string(REGEX REPLACE "^[^<\"]*[<\"]([^>\"]*).*" "\\1" name "${line}")
    if(name MATCHES "\\.\\./|^/" OR EXISTS "${ROOT}/runtime/${name}")
      message(SEND_ERROR "${source} includes ${name}, but may use only the runtime's public headers")
    endif()
  endforeach()
endforeach()
