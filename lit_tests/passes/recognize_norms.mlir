// RUN: oarlock opt %s --recognize-norms | FileCheck %s

!m = tensor<4x4xf32>
!v = tensor<4xf32>

// CHECK-LABEL: @rms_norm
// CHECK-NEXT: oar.rms_norm %arg0 over [1] epsilon 5.000000e-01
// CHECK-NEXT: return
func.func @rms_norm(%x: !m) -> !m {
  %one = oar.full(1.0 : f32) : !v
  %count = oar.full(4.0 : f32) : !v
  %epsilon = oar.full(0.5 : f32) : !v
  %0 = oar.mul %x, %x : !m
  %1 = oar.reduce sum %0 over [1] : !m -> !v
  %2 = oar.div %1, %count : !v
  %3 = oar.add %epsilon, %2 : !v
  %4 = oar.sqrt %3 : !v
  %5 = oar.div %one, %4 : !v
  %6 = oar.broadcast %5 to [0] : !v -> !m
  %7 = oar.mul %6, %x : !m
  return %7 : !m
}

// CHECK-LABEL: @layer_norm
// CHECK-NEXT: oar.layer_norm %arg0 over [0] epsilon 5.000000e-01
// CHECK-NEXT: return
func.func @layer_norm(%x: !m) -> !m {
  %count = oar.full(4.0 : f32) : !v
  %epsilon = oar.full(0.5 : f32) : !v
  %sum = oar.reduce sum %x over [0] : !m -> !v
  %mean = oar.div %sum, %count : !v
  %spread = oar.broadcast %mean to [1] : !v -> !m
  %centred = oar.sub %x, %spread : !m
  %0 = oar.mul %centred, %centred : !m
  %1 = oar.reduce sum %0 over [0] : !m -> !v
  %2 = oar.div %1, %count : !v
  %3 = oar.add %2, %epsilon : !v
  %4 = oar.sqrt %3 : !v
  %5 = oar.broadcast %4 to [1] : !v -> !m
  %6 = oar.div %centred, %5 : !m
  return %6 : !m
}

// A divisor that is not the count, and statistics that go back along the other axis.
// CHECK-LABEL: @near_misses
// CHECK-NOT: _norm
func.func @near_misses(%x: !m) -> (!m, !m) {
  %count = oar.full(4.0 : f32) : !v
  %unbiased = oar.full(3.0 : f32) : !v
  %0 = oar.mul %x, %x : !m
  %1 = oar.reduce sum %0 over [1] : !m -> !v
  %2 = oar.div %1, %unbiased : !v
  %3 = oar.add %2, %count : !v
  %4 = oar.sqrt %3 : !v
  %5 = oar.broadcast %4 to [0] : !v -> !m
  %6 = oar.div %x, %5 : !m
  %7 = oar.div %1, %count : !v
  %8 = oar.add %7, %count : !v
  %9 = oar.sqrt %8 : !v
  %10 = oar.broadcast %9 to [1] : !v -> !m
  %11 = oar.div %x, %10 : !m
  return %6, %11 : !m, !m
}
