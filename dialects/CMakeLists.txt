# Any MLIR 22 with Python bindings will do: pass MLIR_DIR and LLVM_DIR to choose another.
find_package(LLVM CONFIG REQUIRED)
find_package(MLIR CONFIG REQUIRED)
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "Oarlock needs MLIR 22, and found ${LLVM_PACKAGE_VERSION}")
endif()
list(APPEND CMAKE_MODULE_PATH ${LLVM_CMAKE_DIR} ${MLIR_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

# The bindings' own copy of MLIR. Linking libMLIR.so would load a second one.
find_library(OARLOCK_MLIR_LIBRARY MLIRPythonCAPI REQUIRED NO_CACHE
  HINTS ${MLIR_INSTALL_PREFIX}/_mlir_libs
        ${MLIR_INSTALL_PREFIX}/python_packages/mlir_core/mlir/_mlir_libs)
find_library(OARLOCK_LLVM_LIBRARY LLVM REQUIRED NO_CACHE HINTS ${LLVM_LIBRARY_DIRS})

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

add_library(oar_dialect OBJECT
  lib/Attributes.cpp lib/CInterface.cpp lib/Dialect.cpp lib/Size.cpp lib/Verifiers.cpp
  lib/Shardings.cpp lib/QuantizationVerifiers.cpp
  lib/ExpertVerifiers.cpp)
add_dependencies(oar_dialect oar_tablegen)
set_target_properties(oar_dialect PROPERTIES POSITION_INDEPENDENT_CODE ON)
# MLIR is built without RTTI, while nanobind needs it. -O1 halves the build and costs no speed.
target_compile_options(oar_dialect PRIVATE -fno-rtti -O1)

nanobind_add_module(_native NB_DOMAIN oarlock_dialects bindings/Module.cpp)
target_link_libraries(_native PRIVATE oar_dialect ${OARLOCK_MLIR_LIBRARY} ${OARLOCK_LLVM_LIBRARY})
set_target_properties(_native PROPERTIES
  INSTALL_RPATH "$ORIGIN/../mlir/_mlir_libs;$ORIGIN/../llvm/lib")
install(TARGETS _native LIBRARY DESTINATION oarlock_dialects)
