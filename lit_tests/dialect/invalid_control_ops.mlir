// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4xf32>, %p: tensor<4xi1>) {
  // expected-error @+1 {{operand #1 must be one bool}}
  %0 = "oar.enter"(%x, %p) : (tensor<4xf32>, tensor<4xi1>) -> tensor<4xf32>
  return
}

// -----
func.func @f(%x: tensor<4xf32>, %y: tensor<3xf32>, %p: tensor<i1>) {
  // expected-error @+1 {{all of {onTrue, onFalse, result} have same type}}
  %0 = "oar.merge"(%x, %y, %p) : (tensor<4xf32>, tensor<3xf32>, tensor<i1>) -> tensor<4xf32>
  return
}

// -----
func.func @f(%x: tensor<f32>, %p: tensor<i1>) {
  // expected-error @+1 {{needs one or more variables, each an oar.carry}}
  %0 = oar.repeat (%x) as (%x) while %p : tensor<f32>
  return
}

// -----
func.func @f(%x: tensor<f32>, %p: tensor<i1>) {
  %0 = oar.carry %x : tensor<f32>
  // expected-error @+1 {{needs a limit of at least 1, but got 0}}
  %1 = oar.repeat (%0) as (%0) while %p {limit = 0} : tensor<f32>
  return
}

// -----
func.func @f(%p: tensor<i1>) {
  // expected-error @+1 {{can only leave an oar.repeat}}
  %0 = oar.leave 0 of %p : tensor<f32>
  return
}

// -----
func.func @f(%x: tensor<f32>, %p: tensor<i1>) {
  %0 = oar.carry %x : tensor<f32>
  %1 = oar.repeat (%0) as (%0) while %p : tensor<f32>
  // expected-error @+1 {{has the index 1 among 1 variables}}
  %2 = oar.leave 1 of %1 : tensor<f32>
  return
}

// -----
func.func @f(%x: tensor<f32>, %p: tensor<i1>) {
  %0 = oar.carry %x : tensor<f32>
  %1 = oar.repeat (%0) as (%0) while %p : tensor<f32>
  // expected-error @+1 {{needs a result of the type 'tensor<f32>', but got 'tensor<f64>'}}
  %2 = oar.leave 0 of %1 : tensor<f64>
  return
}
