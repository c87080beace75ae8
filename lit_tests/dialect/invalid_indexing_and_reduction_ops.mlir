// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x4xi64>) {
  // expected-error @+1 {{needs 2 axes, but got 1}}
  %0 = oar.gather %a[%b] axes [-1] : (tensor<2x4xf32>, tensor<2x4xi64>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x4xi64>) {
  // expected-error @+1 {{needs 2 indices, but got 1}}
  %0 = oar.gather %a[%b] axes [-1, -1] : (tensor<2x4xf32>, tensor<2x4xi64>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x4xi64>) {
  // expected-error @+1 {{ties an axis of size 4 to one of size 2}}
  %0 = oar.gather %a[%b] axes [-1, 0] : (tensor<2x4xf32>, tensor<2x4xi64>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2xi64>) {
  // expected-error @+1 {{needs indices of shape [2, 4], but got [2]}}
  %0 = oar.gather %a[%b] axes [-1, 1] : (tensor<2x4xf32>, tensor<2xi64>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>, %b: tensor<2x4xi64>) {
  // expected-error @+1 {{needs elements of type 'f32'}}
  %0 = oar.scatter sum %a, %b[%b] axes [-1, 1] : (tensor<2x4xf32>, tensor<2x4xi64>, tensor<2x4xi64>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<4xi1>, %b: tensor<4xi64>) {
  // expected-error @+1 {{cannot take the sum of bools}}
  %0 = oar.scatter sum %a, %a[%b] axes [-1] : (tensor<4xi1>, tensor<4xi1>, tensor<4xi64>) -> tensor<4xi1>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{one of sum, prod, max, min}}
  %0 = oar.reduce mean %a over [0] : tensor<2x4xf32> -> tensor<4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs ascending axes, but got [1, 1]}}
  %0 = oar.reduce sum %a over [1, 1] : tensor<2x4xf32> -> tensor<2xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a result of shape [4], but got [1, 4]}}
  %0 = oar.reduce sum %a over [0] : tensor<2x4xf32> -> tensor<1x4xf32>
  return
}

// -----
func.func @f(%a: tensor<4xi1>) {
  // expected-error @+1 {{cannot take the prod of bools}}
  %0 = oar.scan prod %a along 0 : tensor<4xi1>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{has axis -1, which rank 2 lacks}}
  %0 = oar.scan sum %a along -1 : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a result of shape [2, 4], but got [2]}}
  %0 = oar.argsort %a along 0 : tensor<2x4xf32> -> tensor<2xi64>
  return
}
