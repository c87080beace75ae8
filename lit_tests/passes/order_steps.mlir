// RUN: oarlock opt %s --order-steps --split-input-file | FileCheck %s

!t = tensor<4xf32>
func.func private @update(!t) -> !t
func.func private @read(!t) -> !t
func.func private @check(!t) -> !t

// CHECK-LABEL: @forward
// CHECK: oar.launch @read
// CHECK-NEXT: oar.launch @check
// CHECK-NEXT: oar.launch @update
func.func @forward(%x: !t) -> (!t, !t) {
  %s = oar.state "s" : !t
  %0 = oar.launch @update(%s) : (!t) -> !t
  oar.update %s with %0 : !t
  %1 = oar.launch @read(%s) : (!t) -> !t
  %2 = oar.launch @check(%x) {checks = [{kind = "index", where = "here"}]} : (!t) -> !t
  return %1, %2 : !t, !t
}

// -----
!t = tensor<4xf32>
func.func private @invariant(!t) -> !t
func.func private @body(!t, !t) -> !t

// CHECK-LABEL: @forward
// CHECK-NEXT: oar.launch @invariant
// CHECK-NEXT: oar.carry
// CHECK-NEXT: oar.launch @body
func.func @forward(%x: !t, %p: tensor<i1>) -> !t {
  %0 = oar.carry %x : !t
  %1 = oar.launch @invariant(%x) : (!t) -> !t
  %2 = oar.launch @body(%0, %1) : (!t, !t) -> !t
  %3 = oar.repeat (%0) as (%2) while %p : !t
  %4 = oar.leave 0 of %3 : !t
  return %4 : !t
}
