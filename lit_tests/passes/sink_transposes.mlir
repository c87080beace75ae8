// RUN: oarlock opt %s --sink-transposes | FileCheck %s

!last = tensor<2x6x4xf32>
!first = tensor<2x4x6xf32>

// CHECK-LABEL: @pooling_stays_channels_last
// CHECK-NEXT: oar.broadcast %arg1 to [2]
// CHECK-NEXT: oar.add %arg0
// CHECK-NEXT: oar.windows {{.*}} along [1]
// CHECK-NEXT: oar.reduce max {{.*}} over [3]
// CHECK-NEXT: return
func.func @pooling_stays_channels_last(%x: !last, %bias: tensor<4xf32>) -> tensor<2x3x4xf32> {
  %0 = oar.transpose %x [0, 2, 1] : !last -> !first
  %1 = oar.broadcast %bias to [1] : tensor<4xf32> -> !first
  %2 = oar.add %0, %1 : !first
  %3 = oar.windows %2 along [2] window [2] strides [2] dilations [1] : !first -> tensor<2x4x3x2xf32>
  %4 = oar.reduce max %3 over [3] : tensor<2x4x3x2xf32> -> tensor<2x4x3xf32>
  %5 = oar.transpose %4 [0, 2, 1] : tensor<2x4x3xf32> -> tensor<2x3x4xf32>
  return %5 : tensor<2x3x4xf32>
}

// CHECK-LABEL: @through_a_reshape
// CHECK-NEXT: oar.reshape %arg0 : tensor<2x3x4xf32> -> tensor<6x4xf32>
// CHECK-NEXT: oar.transpose
func.func @through_a_reshape(%x: tensor<2x3x4xf32>) -> tensor<4x6xf32> {
  %0 = oar.transpose %x [2, 0, 1] : tensor<2x3x4xf32> -> tensor<4x2x3xf32>
  %1 = oar.reshape %0 : tensor<4x2x3xf32> -> tensor<4x6xf32>
  return %1 : tensor<4x6xf32>
}

// CHECK-LABEL: @operands_disagree
// CHECK-NEXT: oar.transpose
// CHECK-NEXT: oar.add
func.func @operands_disagree(%x: !last, %y: !first) -> !first {
  %0 = oar.transpose %x [0, 2, 1] : !last -> !first
  %1 = oar.add %0, %y : !first
  return %1 : !first
}

// A resize takes whole pixels. A gather along the channels would gain nothing.
// CHECK-LABEL: @gathers
// CHECK: oar.gather %arg0[{{.*}}] axes [0, -1, 2]
// CHECK: oar.gather {{.*}} axes [0, -1, 2] : (tensor<2x4x6xf32>
func.func @gathers(%x: tensor<2x6x4xf32>, %i: tensor<9xi64>) -> (tensor<2x4x9xf32>, tensor<2x9x6xf32>) {
  %0 = oar.transpose %x [0, 2, 1] : tensor<2x6x4xf32> -> tensor<2x4x6xf32>
  %1 = oar.broadcast %i to [2] : tensor<9xi64> -> tensor<2x4x9xi64>
  %2 = oar.gather %0[%1] axes [0, 1, -1] : (tensor<2x4x6xf32>, tensor<2x4x9xi64>) -> tensor<2x4x9xf32>
  %3 = oar.broadcast %i to [1] : tensor<9xi64> -> tensor<2x9x6xi64>
  %4 = oar.gather %0[%3] axes [0, -1, 2] : (tensor<2x4x6xf32>, tensor<2x9x6xi64>) -> tensor<2x9x6xf32>
  return %2, %4 : tensor<2x4x9xf32>, tensor<2x9x6xf32>
}
