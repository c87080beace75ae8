// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<?xf32>) {
  // expected-error @+1 {{with static or named sizes}}
  %0 = oar.exp %a : tensor<?xf32>
  return
}

// -----
func.func @f(%a: tensor<?xf32, #oar.sizes<4>>) {
  // expected-error @+1 {{with static or named sizes}}
  %0 = oar.exp %a : tensor<?xf32, #oar.sizes<4>>
  return
}

// -----
func.func @f(%a: tensor<4xf32, #oar.sizes<4>>) {
  // expected-error @+1 {{with static or named sizes}}
  %0 = oar.exp %a : tensor<4xf32, #oar.sizes<4>>
  return
}

// -----
func.func @f(%a: tensor<2x4xi64>) {
  // expected-error @+1 {{must be tensor of floats}}
  %0 = oar.exp %a : tensor<2x4xi64>
  return
}

// -----
func.func @f(%a: tensor<4xi1>) {
  // expected-error @+1 {{must be tensor of numbers}}
  %0 = oar.add %a, %a : tensor<4xi1>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{must be tensor of bools or integers}}
  %0 = oar.and %a, %a : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<4xi1>) {
  // expected-error @+1 {{must be tensor of integers}}
  %0 = oar.shl %a, %a : tensor<4xi1>
  return
}

// -----
func.func @f(%a: tensor<?xf32, #oar.sizes<n>>, %b: tensor<?xf32, #oar.sizes<m>>) {
  // expected-error @+1 {{have same type}}
  %0 = "oar.add"(%a, %b) : (tensor<?xf32, #oar.sizes<n>>, tensor<?xf32, #oar.sizes<m>>) -> tensor<?xf32, #oar.sizes<n>>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{one of eq, ne, lt, le, gt, ge}}
  %0 = oar.compare less %a, %a : tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<4xi1>, %b: tensor<2x4xf32>) {
  // expected-error @+1 {{the condition is bool, in the result's shape}}
  %0 = "oar.select"(%a, %b, %b) : (tensor<4xi1>, tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  return
}

// -----
func.func @f(%a: tensor<2x4xf32>) {
  // expected-error @+1 {{needs a result of shape [2, 4], but got [8]}}
  %0 = oar.cast %a : tensor<2x4xf32> -> tensor<8xf16>
  return
}
