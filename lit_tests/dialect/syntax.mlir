// Printing is the inverse of parsing.
// RUN: oarlock opt %s > %t && oarlock opt %t | diff %t - && FileCheck %s < %t
// RUN: oarlock opt %s --mlir-print-debuginfo | FileCheck %s --check-prefix=LOCATION

!rows = tensor<?x4xf32, #oar.sizes<n, 4>>
!m = tensor<2x4xf32>
!i = tensor<2x4xi64>
oar.dim n from 1 to 8 example 2

// CHECK-LABEL: @sources
func.func @sources(%x: !m) {
  // CHECK: oar.weight "layer.weight" : tensor<2x4xf32>
  // LOCATION: loc("model.py":12:0)
  // LOCATION: loc("aten.linear"(
  // LOCATION: loc("encoder.dense"(
  %0 = oar.weight "layer.weight" : !m loc("encoder.dense"("aten.linear"("model.py":12:0)))
  // CHECK: %[[STATE:.*]] = oar.state "history" : tensor<2x4xf32>
  %1 = oar.state "history" : !m
  // CHECK: oar.update %[[STATE]] with %arg0 : tensor<2x4xf32>
  oar.update %1 with %x : !m
  // CHECK: oar.full(255 : ui8) : tensor<3xui8>
  %2 = oar.full(255 : ui8) : tensor<3xui8>
  // CHECK: oar.size [2*n + 1] : tensor<i64>
  %3 = oar.size [1 + n + n] : tensor<i64>
  // CHECK: oar.iota along 0 : tensor<?xi64, #oar.sizes<n>>
  %4 = oar.iota along 0 : tensor<?xi64, #oar.sizes<n>>
  return
}

// CHECK-LABEL: @elementwise
func.func @elementwise(%x: !m) {
  // CHECK: oar.exp %arg0 : tensor<2x4xf32>
  %0 = oar.exp %x : !m
  // CHECK: oar.add %arg0, %0 : tensor<2x4xf32>
  %1 = oar.add %x, %0 : !m
  // CHECK: oar.compare le %0, %1 : tensor<2x4xf32>
  %2 = oar.compare le %0, %1 : !m
  // CHECK: oar.select %2, %0, %1 : tensor<2x4xf32>
  %3 = oar.select %2, %0, %1 : !m
  // CHECK: oar.cast %3 : tensor<2x4xf32> -> tensor<2x4xf8E4M3FN>
  %4 = oar.cast %3 : !m -> tensor<2x4xf8E4M3FN>
  return
}

// CHECK-LABEL: @views
func.func @views(%x: !rows, %y: !m) {
  // CHECK: oar.reshape %arg0 : tensor<?x4xf32, #oar.sizes<n, 4>> -> tensor<?xf32, #oar.sizes<4*n>>
  %0 = oar.reshape %x : !rows -> tensor<?xf32, #oar.sizes<n*4>>
  // CHECK: oar.transpose %arg1 [1, 0] :
  %1 = oar.transpose %y [1, 0] : !m -> tensor<4x2xf32>
  // CHECK: oar.broadcast %arg1 to [0, 2] :
  %2 = oar.broadcast %y to [0, 2] : !m -> tensor<2x9x4xf32>
  // CHECK: oar.slice %arg0 from [n - 1, 3] by [1, -2] :
  %3 = oar.slice %x from [n - 1, 3] by [1, -2] : !rows -> tensor<1x2xf32>
  // CHECK: oar.pad %arg1 low [n, 0] high [0, 1] interior [0, 1](1.000000e+00 : f32) :
  %4 = oar.pad %y low [n, 0] high [0, 1] interior [0, 1] (1.0 : f32) : !m -> tensor<?x8xf32, #oar.sizes<n + 2, 8>>
  // CHECK: oar.windows %arg1 along [1] window [2] strides [1] dilations [2] :
  %5 = oar.windows %y along [1] window [2] strides [1] dilations [2] : !m -> tensor<2x2x2xf32>
  // CHECK: oar.concat %arg0, %arg1 along 0 :
  %6 = oar.concat %x, %y along 0 : !rows, !m -> tensor<?x4xf32, #oar.sizes<n + 2, 4>>
  // CHECK: oar.materialize %arg1 : tensor<2x4xf32>
  %7 = oar.materialize %y : !m
  return
}

// CHECK-LABEL: @indexing_and_reductions
func.func @indexing_and_reductions(%x: !m, %i: !i) {
  // CHECK: oar.gather %arg0[%arg1] axes [-1, 1] wrap :
  %0 = oar.gather %x[%i] axes [-1, 1] wrap : (!m, !i) -> !m
  // CHECK: oar.scatter sum %arg0, %0[%arg1] axes [0, -1] :
  %1 = oar.scatter sum %x, %0[%i] axes [0, -1] : (!m, !m, !i) -> !m
  // CHECK: oar.reduce max %arg0 over [0, 1] : tensor<2x4xf32> -> tensor<f32>
  %2 = oar.reduce max %x over [0, 1] : !m -> tensor<f32>
  // CHECK: oar.scan prod %arg0 along 1 :
  %3 = oar.scan prod %x along 1 : !m
  // CHECK: oar.argsort %arg0 along 1 descending :
  %4 = oar.argsort %x along 1 descending : !m -> !i
  return
}

// CHECK-LABEL: @contractions_and_fused
func.func @contractions_and_fused(%x: !m, %w: tensor<4x3xf32>, %image: tensor<1x?x4xf32, #oar.sizes<1, n, 4>>,
                                  %filter: tensor<3x2x6xf32>, %mask: tensor<2x2xi1>) {
  // CHECK: oar.matmul %arg0, %arg1 : (tensor<2x4xf32>, tensor<4x3xf32>) -> tensor<2x3xf32>
  %0 = oar.matmul %x, %w : (!m, tensor<4x3xf32>) -> tensor<2x3xf32>
  // CHECK: oar.conv %arg2, %arg3 strides [2] dilations [1] low [1] high [1] groups 2 :
  %1 = oar.conv %image, %filter strides [2] dilations [1] low [1] high [1] groups 2
      : (tensor<1x?x4xf32, #oar.sizes<1, n, 4>>, tensor<3x2x6xf32>) -> tensor<1x?x6xf32, #oar.sizes<1, floordiv(n + 1, 2), 6>>
  // CHECK: oar.softmax %arg0 along 1 :
  %2 = oar.softmax %x along 1 : !m
  // CHECK: oar.layer_norm %arg0 over [1] epsilon 1.000000e-05 :
  %3 = oar.layer_norm %x over [1] epsilon 1.0e-5 : !m
  // CHECK: oar.rms_norm %arg0 over [0, 1] epsilon 0.000000e+00 :
  %4 = oar.rms_norm %x over [0, 1] epsilon 0.0 : !m
  // CHECK: oar.rotary %arg0, %2, %3 :
  %5 = oar.rotary %x, %2, %3 : !m
  // CHECK: oar.attention %arg0, %2, %3 mask %arg4 scale 5.000000e-01 causal :
  %6 = oar.attention %x, %2, %3 mask %mask scale 0.5 causal : (!m, !m, !m, tensor<2x2xi1>) -> !m
  return
}

// CHECK-LABEL: @kernel
func.func private @kernel(%x: !m, %failed: tensor<i1>) -> tensor<9xf32> {
  // CHECK: oar.load %arg0 at [_i0 - 1] where [_i0 - 1] : tensor<2x4xf32> -> tensor<9xf32>
  %0 = oar.load %x at [_i0 - 1] where [_i0 - 1] : !m -> tensor<9xf32>
  // CHECK: oar.evaluate() [n]
  %1 = oar.evaluate() [n]
  // CHECK: oar.read %arg1(%1) at [_v0] where [] : tensor<i1> -> i1
  %2 = oar.read %failed(%1) at [_v0] where [] : tensor<i1> -> i1
  // CHECK: oar.check 0 fails_if %2, %1, %1
  oar.check 0 fails_if %2, %1, %1
  // CHECK: oar.launch @kernel(%arg0, %arg1) at [64*n] :
  %3 = oar.launch @kernel(%x, %failed) at [64*n] : (!m, tensor<i1>) -> tensor<9xf32>
  return %0 : tensor<9xf32>
}
