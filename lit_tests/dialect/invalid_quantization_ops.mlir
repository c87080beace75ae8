// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @partial_block(%x: tensor<4x70xf32>) {
  // expected-error @+1 {{needs a result of shape [4, 3], but got [4, 2]}}
  %0 = oar.amax %x block [1, 32] : tensor<4x70xf32> -> tensor<4x2xf32>
  return
}

// -----

func.func @block_rank(%x: tensor<4x70xf32>) {
  // expected-error @+1 {{needs 2 block extents, but got 1}}
  %0 = oar.amax %x block [32] : tensor<4x70xf32> -> tensor<4x3xf32>
  return
}

// -----

func.func @scale_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{by the rule shared_exponent}}
  %0 = oar.scales shared_exponent %x largest 448.0 : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @overall(%x: tensor<16xf32>, %amax: tensor<1xf32>) {
  // expected-error @+1 {{needs overall maximum with the rule two_level}}
  %0 = oar.quantize two_level %x, %amax block [16] : (tensor<16xf32>, tensor<1xf32>) -> tensor<16xf4E2M1FN>
  return
}

// -----

func.func @scales(%x: tensor<4x8xi8>, %scales: tensor<4xf32>) {
  // expected-error @+1 {{needs scales of shape [4, 1], but got [4]}}
  %0 = oar.dequantize %x, %scales block [1, 0] : (tensor<4x8xi8>, tensor<4xf32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @missing_scales(%x: tensor<4x8xf32>, %w: tensor<8x2xi8>) {
  // expected-error @+1 {{needs 1 tensors of scales, but got 0}}
  %0 = oar.scaled_matmul %x, %w rhs_block [0, 1] : (tensor<4x8xf32>, tensor<8x2xi8>) -> tensor<4x2xf32>
  return
}

// -----

func.func @integer_sums(%x: tensor<4x8xi8>, %w: tensor<8x2xi8>) {
  // expected-error @+1 {{sums in i32, not}}
  %0 = oar.scaled_matmul %x, %w : (tensor<4x8xi8>, tensor<8x2xi8>) -> tensor<4x2xf32>
  return
}

// -----

func.func @pairs(%x: tensor<4xui8>) {
  // expected-error @+1 {{needs a result of shape [8], but got [4]}}
  %0 = oar.unpack %x : tensor<4xui8> -> tensor<4xf4E2M1FN>
  return
}

// -----

func.func @noise(%x: tensor<4x8xf32>, %amax: tensor<4x1xf32>) {
  // expected-error @+1 {{needs noise of shape [4, 8], but got [4, 1]}}
  %0 = oar.quantize_randomly exact %x, %amax noise %amax block [1, 0]
    : (tensor<4x8xf32>, tensor<4x1xf32>, tensor<4x1xf32>) -> tensor<4x8xf8E5M2>
  return
}

// -----

func.func @stack_of_weights(%x: tensor<4x8xf32>, %w: tensor<3x8x2xf32>) {
  // expected-error @+1 {{needs matrices, but got [4, 8] and [3, 8, 2]}}
  %0 = oar.linear forward %x, %w of "w" in "fp8" : (tensor<4x8xf32>, tensor<3x8x2xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @other_axis(%dy: tensor<4x8xf32>, %w: tensor<8x2xf32>) {
  // expected-error @+1 {{needs a right operand of shape [8, 8], but got [8, 2]}}
  %0 = oar.linear input_gradient %dy, %w of "w" in "fp8" : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @transposed(%x: tensor<4x8xf32>, %dy: tensor<4x2xf32>) {
  // expected-error @+1 {{needs a result of shape [2, 8], but got [8, 2]}}
  %0 = oar.linear weight_gradient %x, %dy transposed of "w" in "fp8"
    : (tensor<4x8xf32>, tensor<4x2xf32>) -> tensor<8x2xf32>
  return
}
