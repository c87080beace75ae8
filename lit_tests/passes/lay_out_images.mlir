// RUN: oarlock opt %s --lay-out-images | FileCheck %s

!wide = tensor<1x8x16xf32>

// Few channels: the padding is stored.
// CHECK: %[[PADDED:.*]] = oar.pad %arg0 low [0, 1, 0] high [0, 1, 0]
// CHECK: %[[STORED:.*]] = oar.materialize %[[PADDED]]
// CHECK: %[[FIRST:.*]] = oar.conv %[[STORED]], %arg1 strides [1] dilations [1] low [0] high [0]
// Channels that are adjacent already.
// CHECK-NEXT: oar.conv %[[FIRST]], %arg2 strides [1] dilations [1] low [1] high [1]
// A view is copied.
// CHECK: oar.transpose
// CHECK-NEXT: oar.materialize
// CHECK-NEXT: oar.conv
func.func @forward(%x: tensor<1x8x3xf32>, %a: tensor<3x3x16xf32>, %b: tensor<3x16x16xf32>, %y: tensor<1x16x8xf32>) -> (!wide, !wide) {
  %0 = oar.conv %x, %a strides [1] dilations [1] low [1] high [1] groups 1 : (tensor<1x8x3xf32>, tensor<3x3x16xf32>) -> !wide
  %1 = oar.conv %0, %b strides [1] dilations [1] low [1] high [1] groups 1 : (!wide, tensor<3x16x16xf32>) -> !wide
  %2 = oar.transpose %y [0, 2, 1] : tensor<1x16x8xf32> -> !wide
  %3 = oar.conv %2, %b strides [1] dilations [1] low [1] high [1] groups 1 : (!wide, tensor<3x16x16xf32>) -> !wide
  return %1, %3 : !wide, !wide
}
