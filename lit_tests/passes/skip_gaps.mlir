// RUN: oarlock opt %s --skip-gaps | FileCheck %s

// Both phases have two taps, so they are one convolution.
// CHECK-LABEL: @forward
// CHECK-NOT: oar.pad
// CHECK: %[[BOTH:.*]] = oar.concat
// CHECK-NEXT: oar.conv %arg0, %[[BOTH]] {{.*}} low [1] high [1] {{.*}} -> tensor<1x6x16xf32>
// One has two taps, and the other one.
// CHECK: oar.conv %arg0, {{.*}} low [1] high [0] {{.*}} tensor<2x4x8xf32>)
// CHECK-NEXT: oar.conv %arg0, {{.*}} low [0] high [0] {{.*}} tensor<1x4x8xf32>)
// CHECK-NOT: oar.conv
func.func @forward(%x: tensor<1x5x4xf32>, %a: tensor<4x4x8xf32>, %b: tensor<3x4x8xf32>) -> (tensor<1x10x8xf32>, tensor<1x9x8xf32>) {
  %0 = oar.pad %x low [0, 0, 0] high [0, 0, 0] interior [0, 1, 0] (0.0 : f32) : tensor<1x5x4xf32> -> tensor<1x9x4xf32>
  %1 = oar.conv %0, %a strides [1] dilations [1] low [2] high [2] groups 1 : (tensor<1x9x4xf32>, tensor<4x4x8xf32>) -> tensor<1x10x8xf32>
  %2 = oar.conv %0, %b strides [1] dilations [1] low [1] high [1] groups 1 : (tensor<1x9x4xf32>, tensor<3x4x8xf32>) -> tensor<1x9x8xf32>
  return %1, %2 : tensor<1x10x8xf32>, tensor<1x9x8xf32>
}
