# Gives kiln::kiln, the program kiln::cli, and kiln_add_pack. Users need none of Kiln's dependencies.
include("${CMAKE_CURRENT_LIST_DIR}/kilnTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/KilnAddPack.cmake")
