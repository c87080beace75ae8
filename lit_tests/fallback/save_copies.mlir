// RUN: oarlock opt %s --save-copies | FileCheck %s

!m = tensor<8x8xf32>
func.func @forward(%x: !m) -> !m {
  // A tie leaves an op on the chip.
  // CHECK: oar.neg %0 :
  %0 = oar.matmul %x, %x : (!m, !m) -> !m
  %1 = oar.neg %0 : !m
  %2 = oar.sin %1 {oar.fallback = "no sine"} : !m
  // CHECK: oar.abs %2 {oar.fallback = "{{.*}} saves copies"}
  %3 = oar.abs %2 : !m
  %4 = oar.sin %3 {oar.fallback = "no sine"} : !m
  // A contraction stays, although it costs two copies.
  // CHECK: oar.matmul %4, %4 :
  %5 = oar.matmul %4, %4 : (!m, !m) -> !m
  %6 = oar.sin %5 {oar.fallback = "no sine"} : !m
  return %6 : !m
}
