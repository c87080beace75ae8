// RUN: oarlock opt %s --split-input-file --verify-diagnostics

!t = tensor<3x4xf32>
func.func @f(%a: !t, %k: tensor<3x4xi1>) {
  // expected-error @+1 {{needs weights to keep of shape [3, 3], but got [3, 4]}}
  %0 = oar.attention %a, %a, %a keep %k scale 1.0 : (!t, !t, !t, tensor<3x4xi1>) -> !t
  return
}

// -----
!t = tensor<3x4xf32>
!r = tensor<3x1xf32>
func.func @f(%a: !t, %r: !r) {
  // expected-error @+1 {{needs a cotangent of shape [3, 4], but got [3, 1]}}
  %0 = oar.attention_gradient "key" %a, %a, %a, %r, %r scale 1.0 : (!t, !t, !t, !r, !r) -> !t
  return
}

// -----
!t = tensor<3x4xf32>
func.func @f(%a: !t) {
  // expected-error @+1 {{needs a baseline of shape [3, 1], but got [3, 4]}}
  %0 = oar.attention_gradient "key" %a, %a, %a, %a, %a scale 1.0 : (!t, !t, !t, !t, !t) -> !t
  return
}

// -----
!t = tensor<3x4xf32>
!r = tensor<3x1xf32>
func.func @f(%a: !t, %r: !r) {
  // expected-error @+1 {{needs a result of shape [3, 3], but got [3, 4]}}
  %0 = oar.attention_gradient "scores" %a, %a, %a, %a, %r scale 1.0 : (!t, !t, !t, !t, !r) -> !t
  return
}

// -----
!t = tensor<3x4xf32>
func.func @f(%a: !t) {
  // expected-error @+1 {{has no parts, since it gives statistics}}
  %0 = oar.flash %a, %a, %a scale 1.0 order [0] parts [2] statistics : (!t, !t, !t) -> tensor<2x3x2xf32>
  return
}

// -----
!t = tensor<3x4xf32>
!r = tensor<3x1xf32>
func.func @f(%a: !t, %r: !r) {
  // expected-error @+1 {{needs statistics of shape [3, 2], but got [3, 1]}}
  %0 = oar.flash_gradient "key" %a, %a, %a, %a, %r, %r scale 1.0 order [0] : (!t, !t, !t, !t, !r, !r) -> !t
  return
}

// -----
!t = tensor<3x4xf32>
!r = tensor<3x1xf32>
!s = tensor<3x2xf32>
func.func @f(%a: !t, %r: !r, %s: !s) {
  // expected-error @+1 {{has parts only for the gradient by the query}}
  %0 = oar.flash_gradient "key" %a, %a, %a, %a, %r, %s scale 1.0 order [0] parts [2] : (!t, !t, !t, !t, !r, !s) -> tensor<2x3x4xf32>
  return
}

// -----
!t = tensor<3x4xf32>
func.func @f(%a: !t) {
  // expected-error @+1 {{needs weights to keep for its gain}}
  %0 = oar.attention %a, %a, %a gain 2.0 scale 1.0 : (!t, !t, !t) -> !t
  return
}
