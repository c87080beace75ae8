include(cmake/find-mlir.cmake)
list(APPEND CMAKE_MODULE_PATH ${LLVM_CMAKE_DIR} ${MLIR_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

set(CMAKE_CXX_STANDARD 17)
include_directories(SYSTEM ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
include_directories(include ${CMAKE_CURRENT_BINARY_DIR})

set(LLVM_TARGET_DEFINITIONS include/oar/Ops.td)
mlir_tablegen(OarDialect.h.inc -gen-dialect-decls)
mlir_tablegen(OarDialect.cpp.inc -gen-dialect-defs)
mlir_tablegen(OarAttributes.h.inc -gen-attrdef-decls -attrdefs-dialect=oar)
mlir_tablegen(OarAttributes.cpp.inc -gen-attrdef-defs -attrdefs-dialect=oar)
mlir_tablegen(OarOps.h.inc -gen-op-decls)
mlir_tablegen(OarOps.cpp.inc -gen-op-defs)
add_public_tablegen_target(oar_tablegen)

# Shared, so that extensions see the same ops and attributes as Oarlock does.
add_library(oar_dialect SHARED
  lib/Attributes.cpp lib/CInterface.cpp lib/Dialect.cpp lib/Size.cpp lib/Verifiers.cpp
  lib/Shardings.cpp lib/QuantizationVerifiers.cpp
  lib/ExpertVerifiers.cpp lib/CustomVerifiers.cpp lib/ControlVerifiers.cpp)
add_dependencies(oar_dialect oar_tablegen)
target_link_libraries(oar_dialect PRIVATE ${OARLOCK_MLIR_LIBRARY} ${OARLOCK_LLVM_LIBRARY})
# C++ has no stable ABI, so the name is the release's.
set_target_properties(oar_dialect PROPERTIES
  OUTPUT_NAME oar-${SKBUILD_PROJECT_VERSION} EXPORT_NAME dialect DEFINE_SYMBOL ""
  INSTALL_RPATH "$ORIGIN/../../mlir/_mlir_libs;$ORIGIN/../../llvm/lib")
# MLIR is built without RTTI, while nanobind needs it. -O1 halves the build and costs no speed.
target_compile_options(oar_dialect PRIVATE -fno-rtti -O1)

nanobind_add_module(_native NB_DOMAIN oarlock_dialects bindings/Module.cpp)
target_link_libraries(_native PRIVATE oar_dialect ${OARLOCK_MLIR_LIBRARY} ${OARLOCK_LLVM_LIBRARY})
set_target_properties(_native PROPERTIES
  INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../mlir/_mlir_libs;$ORIGIN/../llvm/lib")
install(TARGETS _native LIBRARY DESTINATION oarlock_dialects)

# The Python package is also the prefix that extensions build against.
set(headers oarlock_dialects/include)
set(config oarlock_dialects/lib/cmake/oarlock_dialects)
install(TARGETS oar_dialect EXPORT oarlock_dialects
  LIBRARY DESTINATION oarlock_dialects/lib INCLUDES DESTINATION ${headers})
install(DIRECTORY include/oar DESTINATION ${headers} PATTERN CInterface.h EXCLUDE)
foreach(part Dialect Attributes Ops)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/Oar${part}.h.inc DESTINATION ${headers})
endforeach()
install(EXPORT oarlock_dialects NAMESPACE oarlock:: FILE targets.cmake DESTINATION ${config})
install(DIRECTORY cmake/ DESTINATION ${config})
