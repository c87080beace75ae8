// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<2x4xf32>, %b: tensor<4xf32>) {
  // expected-error @+1 {{needs matrices, but got [2, 4] and [4]}}
  %0 = oar.matmul %a, %b : (tensor<2x4xf32>, tensor<4xf32>) -> tensor<2xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a right operand of shape [4, 4], but got [2, 4]}}
  %0 = oar.matmul %a, %b : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<3x2x4xf32>, %b: tensor<1x4x4xf32>) {
  // expected-error @+1 {{needs a right operand of shape [3, 4, 4]}}
  %0 = oar.matmul %a, %b : (tensor<3x2x4xf32>, tensor<1x4x4xf32>) -> tensor<3x2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<1x8x4xf32>, %b: tensor<2x4xf32>) {
  // expected-error @+1 {{needs an input and a filter of one rank}}
  %0 = oar.conv %a, %b strides [1] dilations [1] low [0] high [0] groups 1 : (tensor<1x8x4xf32>, tensor<2x4xf32>) -> tensor<1x8x4xf32>
  return
}

// -----
func.func @f(%a: tensor<1x8x4xf32>, %b: tensor<1x4x4xf32>) {
  // expected-error @+1 {{needs 1 strides, but got 2}}
  %0 = oar.conv %a, %b strides [1, 1] dilations [1] low [0] high [0] groups 1 : (tensor<1x8x4xf32>, tensor<1x4x4xf32>) -> tensor<1x8x4xf32>
  return
}

// -----
func.func @f(%a: tensor<1x8x4xf32>, %b: tensor<?x4x4xf32, #oar.sizes<n, 4, 4>>) {
  // expected-error @+1 {{needs a filter of static shape}}
  %0 = oar.conv %a, %b strides [1] dilations [1] low [0] high [0] groups 1 : (tensor<1x8x4xf32>, tensor<?x4x4xf32, #oar.sizes<n, 4, 4>>) -> tensor<1x8x4xf32>
  return
}

// -----
func.func @f(%a: tensor<1x8x4xf32>, %b: tensor<1x4x4xf32>) {
  // expected-error @+1 {{needs 8 input channels, but got 4}}
  %0 = oar.conv %a, %b strides [1] dilations [1] low [0] high [0] groups 2 : (tensor<1x8x4xf32>, tensor<1x4x4xf32>) -> tensor<1x8x4xf32>
  return
}

// -----
func.func @f(%a: tensor<1x8x4xf32>, %b: tensor<1x2x3xf32>) {
  // expected-error @+1 {{cannot split 3 features into 2 groups}}
  %0 = oar.conv %a, %b strides [1] dilations [1] low [0] high [0] groups 2 : (tensor<1x8x4xf32>, tensor<1x2x3xf32>) -> tensor<1x8x4xf32>
  return
}

// -----
func.func @f(%a: tensor<1x8x4xf32>, %b: tensor<3x4x4xf32>) {
  // expected-error @+1 {{needs a result of shape [1, 6, 4], but got [1, 8, 4]}}
  %0 = oar.conv %a, %b strides [1] dilations [1] low [0] high [0] groups 1 : (tensor<1x8x4xf32>, tensor<3x4x4xf32>) -> tensor<1x8x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{has axis 2, which rank 2 lacks}}
  %0 = oar.softmax %a along 2 : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs ascending axes}}
  %0 = oar.layer_norm %a over [1, 0] epsilon 0.1 : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{has axis 3, which rank 2 lacks}}
  %0 = oar.rms_norm %a over [3] epsilon 0.1 : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<3xf32>) {
  // expected-error @+1 {{needs a last axis of static, even size, but got [3]}}
  %0 = oar.rotary %a, %a, %a : tensor<3xf32>
  return
}

// -----
func.func @f(%a: tensor<4xf32>) {
  // expected-error @+1 {{needs operands of rank 2 or more}}
  %0 = oar.attention %a, %a, %a scale 1.0 : (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<5x3xf32>) {
  // expected-error @+1 {{needs keys of shape [5, 4], but got [5, 3]}}
  %0 = oar.attention %a, %b, %b scale 1.0 : (tensor<2x4xf32>, tensor<5x3xf32>, tensor<5x3xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<5x4xf32>) {
  // expected-error @+1 {{needs values of shape [5, 4], but got [2, 4]}}
  %0 = oar.attention %a, %b, %a scale 1.0 : (tensor<2x4xf32>, tensor<5x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<4xi1>) {
  // expected-error @+1 {{needs a mask of shape [2, 2], but got [4]}}
  %0 = oar.attention %a, %a, %a mask %b scale 1.0 : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<4xi1>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a bias of shape [2, 2], but got [2, 4]}}
  %0 = oar.attention %a, %a, %a bias %a scale 1.0 : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x2xf32>) {
  // expected-error @+1 {{needs a mask for its fill}}
  %0 = oar.attention %a, %a, %a fill %b scale 1.0 : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x2xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x2xi1>) {
  // expected-error @+1 {{needs a fill of shape [2, 2], but got [2, 4]}}
  %0 = oar.attention %a, %a, %a mask %b fill %a scale 1.0 : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x2xi1>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a positive, finite softcap}}
  %0 = oar.attention %a, %a, %a scale 1.0 softcap 0.0 : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf16>) {
  // expected-error @+1 {{needs a wide type for a partial result}}
  %0 = oar.attention %a, %a, %a scale 1.0 partial : (tensor<2x4xf16>, tensor<2x4xf16>, tensor<2x4xf16>) -> tensor<2x6xf16>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs an order of 1 axes, but got [1]}}
  %0 = oar.flash %a, %a, %a scale 1.0 order [1] : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a result of shape [3, 2, 6], but got [2, 4]}}
  %0 = oar.flash %a, %a, %a scale 1.0 order [0] parts [3] : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x?xf32, #oar.sizes<2, n>>) {
  // expected-error @+1 {{needs a static depth and width}}
  %0 = oar.flash %a, %a, %a scale 1.0 order [0] : (tensor<2x?xf32, #oar.sizes<2, n>>, tensor<2x?xf32, #oar.sizes<2, n>>, tensor<2x?xf32, #oar.sizes<2, n>>) -> tensor<2x?xf32, #oar.sizes<2, n>>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x2xi8>) {
  // expected-error @+1 {{needs tiles of shape [1, 1], but got [2, 2]}}
  %0 = oar.flash %a, %a, %a tiles %b scale 1.0 order [0] : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x2xi8>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %s: tensor<2x1xf32>) {
  // expected-error @+1 {{needs E4M3 codes and their scales for all three operands}}
  %0 = oar.flash %a, %a, %a scales %s, %s, %s scale 1.0 order [0] : (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x1xf32>, tensor<2x1xf32>, tensor<2x1xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf8E4M3FN>, %s: tensor<2xf32>) {
  // expected-error @+1 {{needs scales of shape [2, 1], but got [2]}}
  %0 = oar.flash %a, %a, %a scales %s, %s, %s scale 1.0 order [0] : (tensor<2x4xf8E4M3FN>, tensor<2x4xf8E4M3FN>, tensor<2x4xf8E4M3FN>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<2x4xf32>
  return
}
