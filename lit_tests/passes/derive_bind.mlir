// RUN: oarlock opt %s --hoist-weights --derive-bind | FileCheck %s

!small = tensor<4xf32>
!large = tensor<512xf32>

// CHECK-LABEL: func.func @prepare
// CHECK-COUNT-3: oar.exp

// The largest comes first, and what no checkpoint can change is left out.
// CHECK-LABEL: func.func @bind
// CHECK-SAME: {oar.name = "large#prepared2"}, tensor<4xf32> {oar.name = "small#prepared0"})
// CHECK-NEXT: oar.weight "large"
// CHECK-NEXT: oar.exp
// CHECK-NEXT: oar.weight "small"
// CHECK-NEXT: oar.exp
// CHECK-NEXT: return
module attributes {oar.naming = "{\"fixed\": [\"ramp\"]}"} {
  func.func @forward() -> (!small, !small, !large) {
    %small = oar.weight "small" : !small
    %ramp = oar.weight "ramp" : !small
    %large = oar.weight "large" : !large
    %0 = oar.exp %small : !small
    %1 = oar.exp %ramp : !small
    %2 = oar.exp %large : !large
    return %0, %1, %2 : !small, !small, !large
  }
}
