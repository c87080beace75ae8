// RUN: oarlock opt %s --simplify-control --split-input-file | FileCheck %s

// CHECK-LABEL: @forward
// CHECK-NEXT: %[[Y:.*]] = oar.sin %arg0
// CHECK-NEXT: return %[[Y]]
func.func @forward(%x: tensor<4xf32>) -> tensor<4xf32> {
  %p = oar.full(true) : tensor<i1>
  %0 = oar.enter %x if %p : tensor<4xf32>
  %1 = oar.sin %0 : tensor<4xf32>
  %2 = oar.enter %x if not %p : tensor<4xf32>
  %3 = oar.merge %1 else %2 by %p : tensor<4xf32>
  return %3 : tensor<4xf32>
}

// -----
// The weights are seen from inside, but their division must still wait for the predicate.
// CHECK-LABEL: @forward
// CHECK: %[[A:.*]] = oar.weight "a"
// CHECK: %[[B:.*]] = oar.weight "b"
// CHECK: %[[INSIDE:.*]] = oar.enter %[[B]] if %arg1
// CHECK: oar.div %[[A]], %[[INSIDE]]
func.func @forward(%x: tensor<4xi64>, %p: tensor<i1>) -> tensor<4xi64> {
  %a = oar.weight "a" : tensor<4xi64>
  %b = oar.weight "b" : tensor<4xi64>
  %0 = oar.enter %a if %p : tensor<4xi64>
  %1 = oar.enter %b if %p : tensor<4xi64>
  %2 = oar.div %0, %1 : tensor<4xi64>
  %3 = oar.merge %2 else %x by %p : tensor<4xi64>
  return %3 : tensor<4xi64>
}

// -----
// One variable never changes, and nothing reads another.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[X:.*]] = oar.carry %arg0
// CHECK-NEXT: %[[Y:.*]] = oar.mul %[[X]], %arg0
// CHECK-NEXT: oar.compare
// CHECK-NEXT: oar.repeat (%[[X]]) as (%[[Y]])
// CHECK-NEXT: oar.leave 0
func.func @forward(%x: tensor<f32>) -> tensor<f32> {
  %fixed = oar.carry %x : tensor<f32>
  %unread = oar.carry %x : tensor<f32>
  %0 = oar.carry %x : tensor<f32>
  %1 = oar.mul %0, %fixed : tensor<f32>
  %2 = oar.sin %unread : tensor<f32>
  %p = oar.compare lt %1, %0 : tensor<f32>
  %loop = oar.repeat (%fixed, %unread, %0) as (%fixed, %2, %1) while %p
      : tensor<f32>, tensor<f32>, tensor<f32>
  %3 = oar.leave 2 of %loop : tensor<f32>
  return %3 : tensor<f32>
}
