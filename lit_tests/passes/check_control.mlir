// RUN: oarlock opt %s --check-program --split-input-file --verify-diagnostics

func.func @forward(%x: tensor<f32>, %p: tensor<i1>) -> tensor<f32> {
  %0 = oar.enter %x if %p : tensor<f32>
  // expected-error @+1 {{is inside a branch or a loop, but its result is used outside}}
  %1 = oar.merge %x else %0 by %p : tensor<f32>
  return %1 : tensor<f32>
}

// -----
func.func @forward(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{starts a loop that has no end}}
  %0 = oar.carry %x : tensor<f32>
  return %0 : tensor<f32>
}
