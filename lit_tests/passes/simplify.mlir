// RUN: oarlock opt %s --simplify | FileCheck %s

!m = tensor<2x4xf32>

// CHECK-LABEL: @constants
// CHECK-NEXT: oar.full(6.000000e+00 : f32) : tensor<8xf32>
// CHECK-NEXT: return
func.func @constants() -> tensor<8xf32> {
  %0 = oar.full(2.0 : f32) : !m
  %1 = oar.full(3.0 : f32) : !m
  %2 = oar.mul %0, %1 : !m
  %3 = oar.reshape %2 : !m -> tensor<8xf32>
  return %3 : tensor<8xf32>
}

// CHECK-LABEL: @division_by_zero_is_left_for_run_time
// CHECK: oar.div
func.func @division_by_zero_is_left_for_run_time() -> tensor<i32> {
  %0 = oar.full(0 : i32) : tensor<i32>
  %1 = oar.div %0, %0 : tensor<i32>
  return %1 : tensor<i32>
}

// CHECK-LABEL: @views_cancel
// CHECK-NEXT: return %arg0
func.func @views_cancel(%x: !m) -> !m {
  %0 = oar.transpose %x [1, 0] : !m -> tensor<4x2xf32>
  %1 = oar.reshape %0 : tensor<4x2xf32> -> tensor<8xf32>
  %2 = oar.reshape %1 : tensor<8xf32> -> tensor<4x2xf32>
  %3 = oar.transpose %2 [1, 0] : tensor<4x2xf32> -> !m
  return %3 : !m
}

// Adding 0.0 turns -0.0 into 0.0, so only the product goes.
// CHECK-LABEL: @identities
// CHECK-NOT: oar.mul
// CHECK: oar.add %arg0
func.func @identities(%x: !m) -> !m {
  %one = oar.full(1.0 : f32) : !m
  %zero = oar.full(0.0 : f32) : !m
  %0 = oar.mul %one, %x : !m
  %1 = oar.add %0, %zero : !m
  return %1 : !m
}

// CHECK-LABEL: @only_an_exact_round_trip_goes
// CHECK-NEXT: oar.cast %arg0 : tensor<2x4xf32> -> tensor<2x4xf16>
// CHECK-NEXT: %[[ROUNDED:.*]] = oar.cast
// CHECK-NEXT: return %[[ROUNDED]], %arg0
func.func @only_an_exact_round_trip_goes(%x: !m) -> (!m, !m) {
  %0 = oar.cast %x : !m -> tensor<2x4xf16>
  %1 = oar.cast %0 : tensor<2x4xf16> -> !m
  %2 = oar.cast %x : !m -> tensor<2x4xf64>
  %3 = oar.cast %2 : tensor<2x4xf64> -> !m
  return %1, %3 : !m, !m
}

// CHECK-LABEL: @work_moves_before_a_broadcast
// CHECK-NEXT: oar.exp %arg0 : tensor<4xf32>
// CHECK-NEXT: oar.broadcast
func.func @work_moves_before_a_broadcast(%x: tensor<4xf32>) -> !m {
  %0 = oar.broadcast %x to [1] : tensor<4xf32> -> !m
  %1 = oar.exp %0 : !m
  return %1 : !m
}

// CHECK-LABEL: @empty_contraction
// CHECK-NEXT: oar.full(0.000000e+00 : f32) : tensor<2x4xf32>
func.func @empty_contraction(%a: tensor<2x0xf32>, %b: tensor<0x4xf32>) -> !m {
  %0 = oar.matmul %a, %b : (tensor<2x0xf32>, tensor<0x4xf32>) -> !m
  return %0 : !m
}

// CHECK-LABEL: @only_zeros_join_a_convolution
// CHECK-NEXT: oar.conv %arg0, %arg1 strides [1] dilations [1] low [2] high [0]
// CHECK-NEXT: oar.pad
// CHECK-NEXT: oar.conv {{.*}} low [1] high [0]
func.func @only_zeros_join_a_convolution(%x: tensor<1x4x1xf32>, %w: tensor<3x1x1xf32>) -> (tensor<1x4x1xf32>, tensor<1x4x1xf32>) {
  %0 = oar.pad %x low [0, 1, 0] high [0, 0, 0] interior [0, 0, 0] (0.0 : f32) : tensor<1x4x1xf32> -> tensor<1x5x1xf32>
  %1 = oar.conv %0, %w strides [1] dilations [1] low [1] high [0] groups 1 : (tensor<1x5x1xf32>, tensor<3x1x1xf32>) -> tensor<1x4x1xf32>
  %2 = oar.pad %x low [0, 1, 0] high [0, 0, 0] interior [0, 0, 0] (1.0 : f32) : tensor<1x4x1xf32> -> tensor<1x5x1xf32>
  %3 = oar.conv %2, %w strides [1] dilations [1] low [1] high [0] groups 1 : (tensor<1x5x1xf32>, tensor<3x1x1xf32>) -> tensor<1x4x1xf32>
  return %1, %3 : tensor<1x4x1xf32>, tensor<1x4x1xf32>
}
