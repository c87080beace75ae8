// RUN: oarlock opt %s --hoist-weights | FileCheck %s

!v = tensor<512xf32>
!m = tensor<512x512xf32>

// CHECK-LABEL: @prepare
// CHECK-SAME: -> (tensor<512xf32> {oar.name = "w#prepared0"})
// CHECK-NEXT: oar.weight "w"
// CHECK-NEXT: oar.exp
// CHECK-NEXT: return

// CHECK-LABEL: @forward
// CHECK-NEXT: %[[PREPARED:.*]] = oar.weight "w#prepared0"
// Views stay, and so does a result far larger than its weights.
// CHECK-NEXT: oar.broadcast %[[PREPARED]] to [0]
// CHECK-NEXT: oar.broadcast %[[PREPARED]] to [1]
// CHECK-NEXT: oar.mul
// A state changes from call to call.
// CHECK-NEXT: oar.state "s"
// CHECK-NEXT: oar.exp
func.func @forward() -> (!m, !v) {
  %w = oar.weight "w" : !v
  %0 = oar.exp %w : !v
  %1 = oar.broadcast %0 to [0] : !v -> !m
  %2 = oar.broadcast %0 to [1] : !v -> !m
  %3 = oar.mul %1, %2 : !m
  %s = oar.state "s" : !v
  %4 = oar.exp %s : !v
  return %3, %4 : !m, !v
}
