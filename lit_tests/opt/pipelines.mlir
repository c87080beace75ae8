// Oarlock's passes and MLIR's, with options and nesting.
// RUN: oarlock opt %s --mlir-print-ir-after-all --mlir-timing -o %t \
// RUN:   --pass-pipeline='builtin.module(func.func(cse), set-precision{precision=tf32}, canonicalize{top-down=false})' \
// RUN:   2>&1 | FileCheck %s
// CHECK: IR Dump After func.func(cse)
// CHECK-COUNT-1: oar.exp
// CHECK-NOT: {{oar.exp|round_tf32}}
// CHECK: IR Dump After set-precision
// CHECK: oar.round_tf32
// CHECK: IR Dump After canonicalize
// CHECK: Execution time report
// CHECK: Parser
// CHECK-NEXT: %)  func.func(cse)
// CHECK-NEXT: %)  set-precision
// CHECK-NEXT: %)  canonicalize
// CHECK-NEXT: %)  Output
// CHECK-NEXT: (100.0%)  Total
// RUN: FileCheck %s --check-prefix=FILE < %t
// FILE: oar.matmul {{.*}}tf32

// One dash will do, and a pass for functions is nested by itself.
// RUN: oarlock opt -affine-loop-tile -cse %s -check-program -mlir-print-ir-after-change \
// RUN:   -mlir-print-op-generic 2>&1 | FileCheck %s --check-prefix=CHANGE --implicit-check-not=Dump
// CHANGE: IR Dump After cse
// CHANGE: "oar.exp"(%arg0)

// RUN: not oarlock opt %s -p 'builtin.module(func.func(simplify))' 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NESTED
// NESTED: simplify runs on builtin.module, and not inside func.func
!m = tensor<4x4xf32>
func.func @forward(%x: !m) -> !m {
  %0 = oar.exp %x : !m
  %1 = oar.exp %x : !m
  %2 = oar.matmul %0, %1 : (!m, !m) -> !m
  return %2 : !m
}
