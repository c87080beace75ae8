// The classes that TableGen makes of Npu.td.
#ifndef NPU_H
#define NPU_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "oar/Attributes.h"

#include "NpuDialect.h.inc"
#define GET_TYPEDEF_CLASSES
#include "NpuTypes.h.inc"
#define GET_OP_CLASSES
#include "NpuOps.h.inc"

#endif
