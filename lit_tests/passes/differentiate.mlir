// RUN: oarlock opt %s --differentiate --split-input-file --verify-diagnostics | FileCheck %s

// Two gradients share one sweep, which stops at a stop_gradient.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[PRODUCT:.*]] = oar.mul %arg0, %arg1
// CHECK-NEXT: %[[COS:.*]] = oar.cos %[[PRODUCT]]
// CHECK-NEXT: %[[INNER:.*]] = oar.mul %arg2, %[[COS]]
// CHECK-NEXT: %[[DX:.*]] = oar.mul %[[INNER]], %arg1
// CHECK-NEXT: %[[DW:.*]] = oar.mul %[[INNER]], %arg0
// CHECK-NEXT: return %[[DX]], %[[DW]]
!v = tensor<4xf32>
func.func @forward(%a: !v, %b: !v, %dy: !v) -> (!v, !v) {
  %x = oar.variable 0 of %a : !v
  %w = oar.variable 1 of %b : !v
  %0 = oar.mul %x, %w : !v
  %1 = oar.sin %0 : !v
  %2 = oar.stop_gradient %0 : !v
  %y = oar.add %1, %2 : !v
  %dx = oar.gradient(%y) times (%dy) by %x : (!v) -> !v
  %dw = oar.gradient(%y) times (%dy) by %w : (!v) -> !v
  return %dx, %dw : !v, !v
}

// -----

!v = tensor<4xf32>
func.func @forward(%x: !v) -> !v {
  // expected-error @+1 {{the first operand is an oar.variable}}
  %dx = oar.gradient(%x) times (%x) by %x : (!v) -> !v
  return %dx : !v
}

// -----

!v = tensor<4xf32>
func.func @forward(%a: !v) -> !v {
  %x = oar.variable 0 of %a : !v
  %codes = oar.cast %x : !v -> tensor<4xf8E4M3FN>
  // expected-error @+1 {{has no gradient: float8_e4m3fn cannot hold one}}
  %y = oar.cast %codes : tensor<4xf8E4M3FN> -> !v
  %dx = oar.gradient(%y) times (%a) by %x : (!v) -> !v
  return %dx : !v
}
