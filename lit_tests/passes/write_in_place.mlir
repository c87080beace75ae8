// RUN: oarlock opt %s --form-kernels --lower-to-linalg --insert-copies --order-steps \
// RUN:   --write-in-place=overwrites=1 --split-input-file | FileCheck %s

// The sum reads each element where it writes it, and the transpose does not.
// CHECK: func.func private @add_{{.*}}oar.shared_buffers = array<i64: 0, 2>
// CHECK-LABEL: @forward
// CHECK: oar.launch @div
// CHECK: oar.commit
// CHECK: oar.launch @add
// CHECK: oar.update {{.*}} {oar.in_place}
// CHECK-NOT: oar.in_place
!t = tensor<4x4xi64>
func.func @forward(%x: !t) -> !t {
  %s = oar.state "s" : !t
  %t = oar.state "t" : !t
  %0 = oar.add %s, %x : !t
  oar.update %s with %0 : !t
  %1 = oar.div %x, %x : !t
  %2 = oar.transpose %t [1, 0] : !t -> !t
  oar.update %t with %2 : !t
  return %1 : !t
}

// -----
// A branch that leaves a state alone costs nothing.
// CHECK-LABEL: @forward
// CHECK-NOT: oar.copy
// CHECK: oar.update {{.*}} {oar.in_place}
!t = tensor<4xf32>
func.func @forward(%p: tensor<i1>) {
  %s = oar.state "s" : !t
  %0 = oar.enter %s if %p : !t
  %1 = oar.sin %0 : !t
  %2 = oar.enter %s if not %p : !t
  %3 = oar.merge %1 else %2 by %p : !t
  oar.update %s with %3 : !t
  return
}
