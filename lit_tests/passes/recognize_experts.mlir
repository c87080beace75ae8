// RUN: oarlock opt %s --recognize-experts | FileCheck %s
// RUN: oarlock opt %s --recognize-experts --decompose | FileCheck %s --check-prefix=LOWERED

!stack = tensor<4x3x8xf32>
!chosen = tensor<6x3x8xf32>

// The small gather keeps the check of the indices.
// CHECK-LABEL: @matrix_times_vector
// CHECK-DAG: %[[STACK:.*]] = oar.transpose %arg1
// CHECK-DAG: %[[CHECKED:.*]] = oar.gather %{{.*}}[%arg2] axes [-1] wrap
// CHECK: oar.routed_matmul %{{.*}}, %[[STACK]][%[[CHECKED]]]
// CHECK-NOT: oar.matmul
// LOWERED-LABEL: @matrix_times_vector
// LOWERED: %[[ORDER:.*]] = oar.argsort
// LOWERED: oar.grouped_matmul %{{.*}} order %[[ORDER]] ends
func.func @matrix_times_vector(%x: tensor<6x8x1xf32>, %w: !stack, %ids: tensor<6xi64>)
    -> tensor<6x3x1xf32> {
  %0 = oar.broadcast %ids to [0] : tensor<6xi64> -> tensor<6x3x8xi64>
  %1 = oar.gather %w[%0] axes [-1, 1, 2] wrap : (!stack, tensor<6x3x8xi64>) -> !chosen
  %2 = oar.matmul %1, %x : (!chosen, tensor<6x8x1xf32>) -> tensor<6x3x1xf32>
  return %2 : tensor<6x3x1xf32>
}

// CHECK-LABEL: @an_index_for_each_row
// CHECK-NOT: oar.routed_matmul
func.func @an_index_for_each_row(%x: tensor<6x8x1xf32>, %w: !stack, %ids: tensor<6x3xi64>)
    -> tensor<6x3x1xf32> {
  %0 = oar.broadcast %ids to [0, 1] : tensor<6x3xi64> -> tensor<6x3x8xi64>
  %1 = oar.gather %w[%0] axes [-1, 1, 2] : (!stack, tensor<6x3x8xi64>) -> !chosen
  %2 = oar.matmul %1, %x : (!chosen, tensor<6x8x1xf32>) -> tensor<6x3x1xf32>
  return %2 : tensor<6x3x1xf32>
}
