# Finds MLIR for Oarlock's own build, and for extensions. Any MLIR 22 with Python bindings will do:
# pass MLIR_DIR and LLVM_DIR to choose another.
find_package(LLVM CONFIG QUIET)
find_package(MLIR CONFIG QUIET)
if(NOT LLVM_FOUND OR NOT MLIR_FOUND)
  message(FATAL_ERROR "MLIR's headers were not found: install oarlock[cpp], or set MLIR_DIR")
endif()
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "Oarlock needs MLIR 22, and found ${LLVM_PACKAGE_VERSION}")
endif()

# The bindings' own copy of MLIR. Linking libMLIR.so would load a second one.
find_library(OARLOCK_MLIR_LIBRARY MLIRPythonCAPI REQUIRED NO_CACHE
  HINTS ${MLIR_INSTALL_PREFIX}/_mlir_libs
        ${MLIR_INSTALL_PREFIX}/python_packages/mlir_core/mlir/_mlir_libs)
find_library(OARLOCK_LLVM_LIBRARY LLVM REQUIRED NO_CACHE HINTS ${LLVM_LIBRARY_DIRS})
