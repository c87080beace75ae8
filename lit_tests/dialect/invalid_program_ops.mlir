// RUN: oarlock opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{needs a letter, then letters, digits or '_', but got '_i0'}}
oar.dim _i0 from 1 to 2 example 1

// -----
// expected-error @+1 {{needs 0 <= minimum <= example <= maximum, but got 4, 2 and 8}}
oar.dim n from 4 to 8 example 2

// -----
func.func @f() {
  // expected-error @+1 {{needs a static shape, but got [n]}}
  %0 = oar.weight "w" : tensor<?xf32, #oar.sizes<n>>
  return
}

// -----
func.func @f() {
  // expected-error @+1 {{needs a static shape, but got [n]}}
  %0 = oar.state "w" : tensor<?xf32, #oar.sizes<n>>
  return
}

// -----
func.func @f() {
  // expected-error @+1 {{needs a value of type 'f32', but got 'i32'}}
  %0 = oar.full(1 : i32) : tensor<2xf32>
  return
}

// -----
func.func @f() {
  // expected-error @+1 {{has axis 2, which rank 2 lacks}}
  %0 = oar.iota along 2 : tensor<2x4xi64>
  return
}

// -----
func.func @f() {
  // expected-error @+1 {{with one size}}
  %0 = oar.size [1, 2] : tensor<i64>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  %new = oar.exp %a : tensor<2x4xf32>
  // expected-error @+1 {{can only overwrite an input or a state}}
  oar.update %new with %a : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x4xf32>) {
  // expected-error @+1 {{another update overwrites too}}
  oar.update %a with %b : tensor<2x4xf32>
  oar.update %a with %a : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{names no function: @missing}}
  %0 = oar.launch @missing(%a) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{but its kernel has type}}
  %0 = oar.launch @f(%a) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%cache: tensor<9x4xf32>, %rows: tensor<2x4xf32>) -> tensor<9x4xf32> {
  // expected-error @+1 {{an input that has no other use}}
  %0 = oar.append %rows to %cache : tensor<2x4xf32>, tensor<9x4xf32>
  return %cache : tensor<9x4xf32>
}

// -----
func.func @f(%cache: tensor<9x4xf32>, %rows: tensor<2x5xf32>) {
  // expected-error @+1 {{rows of the same shape}}
  %0 = oar.append %rows to %cache : tensor<2x5xf32>, tensor<9x4xf32>
  return
}
