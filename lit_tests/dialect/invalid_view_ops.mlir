// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<?xf32, #oar.sizes<n>>) {
  // expected-error @+1 {{changes the element count from n to 2*n}}
  %0 = oar.reshape %a : tensor<?xf32, #oar.sizes<n>> -> tensor<?x2xf32, #oar.sizes<n, 2>>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs elements of type 'i32' like its result, but got 'f32'}}
  %0 = oar.reshape %a : tensor<2x4xf32> -> tensor<8xi32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a permutation of 2 axes, but got [1, 1]}}
  %0 = oar.transpose %a [1, 1] : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a result of shape [4, 2], but got [2, 4]}}
  %0 = oar.transpose %a [1, 0] : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs ascending axes, but got [1, 0]}}
  %0 = oar.broadcast %a to [1, 0] : tensor<2x4xf32> -> tensor<4x2xf32>
  return
}

// -----
func.func @f(%a: tensor<1xf32>) {
  // expected-error @+1 {{needs an input of shape [n], but got [1]}}
  %0 = oar.broadcast %a to [0] : tensor<1xf32> -> tensor<?xf32, #oar.sizes<n>>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs 2 starts, but got 1}}
  %0 = oar.slice %a from [0] by [1, 1] : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{has a step of 0}}
  %0 = oar.slice %a from [0, 0] by [1, 0] : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{reads position 4 of an axis of size 4}}
  %0 = oar.slice %a from [0, 1] by [1, 3] : tensor<2x4xf32> -> tensor<2x2xf32>
  return
}

// -----
func.func @f(%a: tensor<?xf32, #oar.sizes<n>>) {
  // expected-error @+1 {{reads position n of an axis of size n}}
  %0 = oar.slice %a from [n] by [1] : tensor<?xf32, #oar.sizes<n>> -> tensor<1xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{has negative padding}}
  %0 = oar.pad %a low [0, -1] high [0, 1] interior [0, 0] (0.0 : f32) : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs interior sizes of at least 0, but got [0, -1]}}
  %0 = oar.pad %a low [0, 0] high [0, 0] interior [0, -1] (0.0 : f32) : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a result of shape [2, 11]}}
  %0 = oar.pad %a low [0, 1] high [0, 0] interior [0, 2] (0.0 : f32) : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs strides of at least 1, but got [0]}}
  %0 = oar.windows %a along [1] window [2] strides [0] dilations [1] : tensor<2x4xf32> -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<?xf32, #oar.sizes<n>>) {
  // expected-error @+1 {{needs a result of shape [floordiv(n + 1, 2) - 1, 3]}}
  %0 = oar.windows %a along [0] window [3] strides [2] dilations [1] : tensor<?xf32, #oar.sizes<n>> -> tensor<?xf32, #oar.sizes<n>>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<3x4xf32>) {
  // expected-error @+1 {{needs an input of shape [2, 4], but got [3, 4]}}
  %0 = oar.concat %a, %b along 1 : tensor<2x4xf32>, tensor<3x4xf32> -> tensor<2x8xf32>
  return
}

// -----
func.func @f(%a: tensor<?xf32, #oar.sizes<n>>) {
  // expected-error @+1 {{needs a result of shape [2*n], but got [n]}}
  %0 = oar.concat %a, %a along 0 : tensor<?xf32, #oar.sizes<n>>, tensor<?xf32, #oar.sizes<n>> -> tensor<?xf32, #oar.sizes<n>>
  return
}

// -----
func.func @f() {
  // expected-error @+1 {{needs at least one input}}
  %0 = "oar.concat"() {axis = 0} : () -> tensor<2x4xf32>
  return
}
