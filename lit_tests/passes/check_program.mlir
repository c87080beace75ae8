// RUN: oarlock opt %s --check-program --split-input-file --verify-diagnostics

!x = tensor<?xf32, #oar.sizes<n>>
oar.dim n from 3 to 9 example 4
func.func @forward(%x: !x) -> tensor<3xf32> {
  %0 = oar.slice %x from [n - 3] by [1] : !x -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

// -----
!x = tensor<?xf32, #oar.sizes<n>>
oar.dim n from 1 to 9 example 4
func.func @forward(%x: !x) -> tensor<3xf32> {
  // expected-error @+1 {{aten.slice in head (model.py:7) reads past its operand when n is 1}}
  %0 = oar.slice %x from [0] by [1] : !x -> tensor<3xf32> loc("head"("aten.slice"("model.py":7:0)))
  return %0 : tensor<3xf32>
}

// -----
oar.dim n from 1 to 9 example 4
func.func @forward() {
  // expected-error @+1 {{has a negative size when n is 1}}
  %0 = oar.iota along 0 : tensor<?xi64, #oar.sizes<n - 2>>
  return
}

// -----
func.func @forward() {
  // expected-error @+1 {{uses n, which no oar.dim declares}}
  %0 = oar.size [n] : tensor<i64>
  return
}

// -----
// expected-error @+1 {{each dimension needs a name of its own, and 'n' is not one}}
oar.dim n from 1 to 9 example 4
oar.dim n from 1 to 5 example 4
func.func @forward() {
  return
}

// -----
func.func @forward(%x: tensor<2xf32>) {
  // expected-error @+1 {{is not an op of the graph}}
  %0 = arith.addf %x, %x : tensor<2xf32>
  return
}

// -----
// expected-error @+1 {{needs a function @forward}}
func.func @main() {
  return
}
