// RUN: oarlock opt %s --insert-copies | FileCheck %s

// In a swap, both variables are saved before either is overwritten.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[FIRST:.*]] = oar.copy %arg0
// CHECK-NEXT: %[[A:.*]] = oar.carry %[[FIRST]]
// CHECK-NEXT: oar.copy %arg1
// CHECK-NEXT: %[[B:.*]] = oar.carry
// CHECK-NEXT: %[[SAVED_B:.*]] = oar.copy %[[B]]
// CHECK-NEXT: %[[SAVED_A:.*]] = oar.copy %[[A]]
// CHECK-NEXT: %[[NEXT_A:.*]] = oar.copy %[[SAVED_B]]
// CHECK-NEXT: %[[NEXT_B:.*]] = oar.copy %[[SAVED_A]]
// CHECK-NEXT: oar.repeat (%[[A]], %[[B]]) as (%[[NEXT_A]], %[[NEXT_B]])
func.func @forward(%x: tensor<f32>, %y: tensor<f32>, %p: tensor<i1>) -> tensor<f32> {
  %a = oar.carry %x : tensor<f32>
  %b = oar.carry %y : tensor<f32>
  %0 = oar.repeat (%a, %b) as (%b, %a) while %p : tensor<f32>, tensor<f32>
  %1 = oar.leave 0 of %0 : tensor<f32>
  return %1 : tensor<f32>
}
