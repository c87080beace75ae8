// RUN: oarlock opt %s --outline-custom --form-kernels | FileCheck %s

// CHECK: func.func private @custom_0(%arg0: tensor<8xf32>) -> (tensor<2xf32>, tensor<2xi64>)
// CHECK-NEXT: oar.reshape %arg0

// The two results come from one launch. Nothing is fused with it, and the reshape is not copied.
// CHECK-LABEL: func.func @forward
// CHECK-NEXT: %[[E:.*]] = oar.launch @exp_0(%arg0)
// CHECK-NEXT: %[[R:.*]]:2 = oar.launch @custom_0(%[[E]]) {checks = [{kind = "status", where = "the custom kernel top, at
// CHECK-NEXT: %[[N:.*]] = oar.launch @neg_1(%[[R]]#0)
// CHECK-NEXT: return %[[N]], %[[R]]#1
func.func @forward(%x: tensor<8xf32>) -> (tensor<2xf32>, tensor<2xi64>) {
  %e = oar.exp %x : tensor<8xf32>
  %r = oar.reshape %e : tensor<8xf32> -> tensor<2x4xf32>
  %a = oar.full(0.0 : f32) : tensor<2xf32>
  %b = oar.full(0 : i64) : tensor<2xi64>
  %largest = oar.custom "lib::top"(%r, %a, %b) {count = 2, index = 0, library = "libtop.so",
      prototype = "int top(const float *, float *, long *)", values = [0, 1, 2]}
      : (tensor<2x4xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<2xf32>
  %place = oar.custom "lib::top"(%r, %a, %b) {count = 2, index = 1, library = "libtop.so",
      prototype = "int top(const float *, float *, long *)", values = [0, 1, 2]}
      : (tensor<2x4xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<2xi64>
  %n = oar.neg %largest : tensor<2xf32>
  return %n, %place : tensor<2xf32>, tensor<2xi64>
}
