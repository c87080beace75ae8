// RUN: oarlock opt %s --split-input-file --verify-diagnostics --check-program --tile-attention

func.func @forward(%x: tensor<2xf32>) -> tensor<2xf32> {
  // expected-error-re @below {{custom op 'oar.{{[a-z]+}}' is unknown}}
  %0 = oar.nothing %x : tensor<2xf32>
}

// -----

!q = tensor<?xf32, #oar.sizes<n>>
oar.dim n from 1 to 8 example 4
func.func @forward(%x: !q) -> tensor<4xf32> {
  %0 = "oar.slice"(%x) {starts = #oar.sizes<0>, steps = array<i64: 1>} : (!q) -> tensor<4xf32>
  // expected-error @above {{reads past its operand}}
  return %0 : tensor<4xf32>
}

// -----

!q = tensor<1x4x8xf64>
func.func @forward(%x: !q) -> !q {
  // expected-remark @+1 {{attention stores its scores, since it computes in float64}}
  %0 = oar.attention %x, %x, %x scale 1.0 : (!q, !q, !q) -> !q
  return %0 : !q
}
