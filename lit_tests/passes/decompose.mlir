// RUN: oarlock opt %s --decompose | FileCheck %s

// CHECK-LABEL: @narrow_softmax_works_in_f32
// CHECK-NEXT: oar.cast %arg0 : tensor<2x4xbf16> -> tensor<2x4xf32>
// CHECK: oar.reduce max
// CHECK: oar.exp
// CHECK: oar.reduce sum
// CHECK: oar.cast {{.*}} -> tensor<2x4xbf16>
// CHECK-NEXT: return
func.func @narrow_softmax_works_in_f32(%x: tensor<2x4xbf16>) -> tensor<2x4xbf16> {
  %0 = oar.softmax %x along 1 : tensor<2x4xbf16>
  return %0 : tensor<2x4xbf16>
}

// CHECK-LABEL: @attention
// CHECK: oar.matmul
// CHECK: oar.compare le
// CHECK: oar.exp
// CHECK: oar.matmul
// CHECK-NOT: oar.attention
func.func @attention(%x: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %0 = oar.attention %x, %x, %x scale 0.5 causal : (tensor<3x4xf32>, tensor<3x4xf32>, tensor<3x4xf32>) -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}

// CHECK-LABEL: @only_the_depthwise_convolution
// CHECK: oar.windows
// CHECK: oar.reduce sum
// CHECK: oar.conv {{.*}} groups 1
func.func @only_the_depthwise_convolution(%x: tensor<1x9x8xf32>, %a: tensor<3x1x8xf32>, %b: tensor<3x8x8xf32>) -> tensor<1x5x8xf32> {
  %0 = oar.conv %x, %a strides [1] dilations [1] low [0] high [0] groups 8 : (tensor<1x9x8xf32>, tensor<3x1x8xf32>) -> tensor<1x7x8xf32>
  %1 = oar.conv %0, %b strides [1] dilations [1] low [0] high [0] groups 1 : (tensor<1x7x8xf32>, tensor<3x8x8xf32>) -> tensor<1x5x8xf32>
  return %1 : tensor<1x5x8xf32>
}
