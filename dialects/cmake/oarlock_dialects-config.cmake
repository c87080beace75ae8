# find_package(oarlock_dialects) gives the target oarlock::dialect and oarlock_add_extension.
if(TARGET oarlock::dialect)
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/find-mlir.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/targets.cmake)
target_include_directories(oarlock::dialect INTERFACE ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
target_link_libraries(oarlock::dialect INTERFACE ${OARLOCK_MLIR_LIBRARY} ${OARLOCK_LLVM_LIBRARY})
target_compile_features(oarlock::dialect INTERFACE cxx_std_17)
target_compile_options(oarlock::dialect INTERFACE -fno-rtti)

# oarlock_add_extension(<target> SOURCES <file>... [ODS <Name.td> DIALECT <namespace>])
#
# Builds lib<target>.so, for `load_extension`. One source says OAR_EXTENSION(...). From Name.td come
# NameDialect, NameTypes, NameAttributes, NameEnums and NameOps, each as .h.inc and .cpp.inc.
function(oarlock_add_extension target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ODS;DIALECT" SOURCES)
  if(arg_UNPARSED_ARGUMENTS OR NOT arg_SOURCES OR (arg_ODS AND NOT arg_DIALECT))
    message(FATAL_ERROR
      "usage: oarlock_add_extension(<target> SOURCES <file>... [ODS <file> DIALECT <namespace>])")
  endif()
  add_library(${target} MODULE ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE oarlock::dialect)
  # Oarlock's library is named after its release, so naming it keeps any other from loading this.
  target_link_options(${target} PRIVATE LINKER:--no-undefined LINKER:--no-as-needed)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  if(arg_ODS)
    _oarlock_generate(${target} Dialect dialect -dialect=${arg_DIALECT})
    _oarlock_generate(${target} Types typedef -typedefs-dialect=${arg_DIALECT})
    _oarlock_generate(${target} Attributes attrdef -attrdefs-dialect=${arg_DIALECT})
    _oarlock_generate(${target} Enums enum)
    _oarlock_generate(${target} Ops op "-op-include-regex=^${arg_DIALECT}[.]")
  endif()
endfunction()

function(_oarlock_generate target part generator)
  cmake_path(ABSOLUTE_PATH arg_ODS OUTPUT_VARIABLE source)
  cmake_path(GET source STEM stem)
  cmake_path(GET source PARENT_PATH folder)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/${target}.generated)
  file(MAKE_DIRECTORY ${generated})
  target_include_directories(${target} PRIVATE ${generated})
  get_target_property(includes oarlock::dialect INTERFACE_INCLUDE_DIRECTORIES)
  list(APPEND includes ${folder})
  list(TRANSFORM includes PREPEND -I)
  set(kinds decls defs)
  set(suffixes h cpp)
  foreach(kind suffix IN ZIP_LISTS kinds suffixes)
    set(output ${generated}/${stem}${part}.${suffix}.inc)
    add_custom_command(OUTPUT ${output}
      COMMAND ${MLIR_TABLEGEN_EXE} -gen-${generator}-${kind} ${ARGN} ${includes} ${source}
              -o ${output} -d ${output}.d
      DEPENDS ${source} DEPFILE ${output}.d VERBATIM)
    target_sources(${target} PRIVATE ${output})
  endforeach()
endfunction()
