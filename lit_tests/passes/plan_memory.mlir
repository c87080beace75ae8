// RUN: oarlock opt %s --plan-memory | FileCheck %s

oar.dim n from 1 to 64 example 8
!m = tensor<?x16xf32, #oar.sizes<n, 16>>
func.func private @step(!m) -> !m

// A chain needs two blocks, however long it is. The output is not in the arena.
// CHECK-LABEL: @forward
// CHECK-SAME: oar.arena = #oar.sizes<128*n>
// CHECK-NEXT: oar.launch @step(%arg0) at [0]
// CHECK-NEXT: oar.launch @step(%0) at [64*n]
// CHECK-NEXT: oar.launch @step(%1) at [0]
// CHECK-NEXT: oar.launch @step(%2) at [64*n]
// CHECK-NEXT: oar.launch @step(%3) :
func.func @forward(%x: !m) -> !m {
  %0 = oar.launch @step(%x) : (!m) -> !m
  %1 = oar.launch @step(%0) : (!m) -> !m
  %2 = oar.launch @step(%1) : (!m) -> !m
  %3 = oar.launch @step(%2) : (!m) -> !m
  %4 = oar.launch @step(%3) : (!m) -> !m
  return %4 : !m
}
