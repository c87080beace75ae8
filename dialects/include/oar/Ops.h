// The op classes of the `oar` dialect.
#ifndef OAR_OPS_H
#define OAR_OPS_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "oar/Attributes.h"

#define GET_OP_CLASSES
#include "OarOps.h.inc"

#endif
