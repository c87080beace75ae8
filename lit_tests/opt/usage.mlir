// Standard input, and MLIR's own passes among Oarlock's.
// RUN: oarlock opt --cse --check-program < %s | FileCheck %s
// CHECK-COUNT-1: oar.exp
// CHECK-NOT: oar.exp

// RUN: not oarlock opt %s --no-such-pass 2>&1 | FileCheck %s --check-prefix=PASS
// PASS: --no-such-pass is not a pass of Oarlock or MLIR

// RUN: not oarlock opt %s --pack-weights=width=3 2>&1 | FileCheck %s --check-prefix=OPTION
// OPTION: --pack-weights has no option 'width'; it has: fallback, panel-bytes

// RUN: not oarlock opt %s.missing 2>&1 | FileCheck %s --check-prefix=FILE
// FILE: cannot read

// RUN: echo 'oar.unknown' | not oarlock opt 2>&1 | FileCheck %s --check-prefix=SYNTAX
// SYNTAX: -:1: error: custom op 'oar.unknown' is unknown

// RUN: not oarlock opt %s --verify-diagnostics 2>&1 | FileCheck %s --check-prefix=UNMET
// UNMET: usage.mlir:[[#@LINE + 1]]: error: expected error 'anything' was not produced
// expected-error @+1 {{anything}}
func.func @forward(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %0 = oar.exp %x : tensor<2xf32>
  %1 = oar.exp %x : tensor<2xf32>
  return %0, %1 : tensor<2xf32>, tensor<2xf32>
}
