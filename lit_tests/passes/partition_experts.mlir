// RUN: oarlock opt %s --split-input-file --propagate-shardings --partition | FileCheck %s

!rows = tensor<6x8xf32>
!stack = tensor<4x8x8xf32>

// The rows travel once each way, and stay with their experts in between.
// CHECK-LABEL: @forward
// CHECK: %[[ROWS:.*]], %[[COUNTS:.*]] = oar.ragged_all_to_all %{{.*}} over {ep} : tensor<2x3x8xf32>, tensor<2x2xi64>
// CHECK-NOT: all_to_all
// CHECK: %[[UP:.*]] = oar.routed_matmul {{.*}} : (tensor<6x8xf32>, tensor<2x8x8xf32>
// CHECK-NOT: all_to_all
// CHECK: %[[HIDDEN:.*]] = oar.tanh %[[UP]]
// CHECK-NOT: all_to_all
// CHECK: oar.routed_matmul %[[HIDDEN]]
// CHECK: oar.ragged_all_to_all %{{.*}} counts %[[COUNTS]] over {ep}
// CHECK-NOT: oar.all_reduce
// CHECK: oar.all_gather %{{.*}} over {ep} delivery
oar.axis ep size 2
func.func @forward(%x: !rows, %chosen: tensor<6xi64>) -> !rows {
  %up = oar.weight "up" {oar.sharding = #oar.sharding<[{ep}, {}, {}]>} : !stack
  %down = oar.weight "down" {oar.sharding = #oar.sharding<[{ep}, {}, {}]>} : !stack
  %0 = oar.routed_matmul %x, %up[%chosen] : (!rows, !stack, tensor<6xi64>) -> !rows
  %1 = oar.tanh %0 : !rows
  %2 = oar.routed_matmul %1, %down[%chosen] : (!rows, !stack, tensor<6xi64>) -> !rows
  return %2 : !rows
}

// -----

!rows = tensor<6x8xf32>
!stack = tensor<4x8x8xf32>

// Work across the rows needs them back.
// CHECK-LABEL: @forward
// CHECK-COUNT-2: oar.ragged_all_to_all
// CHECK: oar.scan sum %{{.*}} along 0
// CHECK-COUNT-2: oar.ragged_all_to_all
oar.axis ep size 2
func.func @forward(%x: !rows, %chosen: tensor<6xi64>) -> !rows {
  %up = oar.weight "up" {oar.sharding = #oar.sharding<[{ep}, {}, {}]>} : !stack
  %0 = oar.routed_matmul %x, %up[%chosen] : (!rows, !stack, tensor<6xi64>) -> !rows
  %1 = oar.scan sum %0 along 0 : !rows
  %2 = oar.routed_matmul %1, %up[%chosen] : (!rows, !stack, tensor<6xi64>) -> !rows
  return %2 : !rows
}
