// RUN: oarlock opt %s --insert-transfers --plan-memory | FileCheck %s

!m = tensor<16xf32>
func.func private @chip(!m, !m) -> !m
func.func private @host(!m, !m) -> !m attributes {oar.fallback}

// Inputs and weights need no copy, and a value needs one however many read it. The state lives
// where it is read. Each side's arena starts at 0.
// CHECK-LABEL: @forward
// CHECK-NEXT: %[[W:.*]] = oar.weight
// CHECK-NEXT: %[[S:.*]] = oar.state "s" {oar.fallback}
// CHECK-NEXT: %[[A:.*]] = oar.launch @chip(%arg0, %[[W]]) at [0]
// CHECK-NEXT: %[[DOWN:.*]] = oar.transfer %[[A]] {oar.fallback}
// CHECK-NEXT: %[[B:.*]] = oar.launch @host(%[[DOWN]], %[[S]]) at [0]
// CHECK-NEXT: %[[C:.*]] = oar.launch @host(%[[DOWN]], %[[W]]) at [64]
// CHECK-NEXT: %[[UP:.*]] = oar.transfer %[[C]] at [0] :
// CHECK-NEXT: %[[D:.*]] = oar.launch @chip(%[[UP]], %[[UP]])
// CHECK-NEXT: oar.update %[[S]] with %[[B]] {oar.fallback}
// CHECK-NEXT: return %[[DOWN]], %[[D]]
func.func @forward(%x: !m) -> (!m, !m) {
  %w = oar.weight "w" : !m
  %s = oar.state "s" : !m
  %0 = oar.launch @chip(%x, %w) : (!m, !m) -> !m
  %1 = oar.launch @host(%0, %s) {oar.fallback} : (!m, !m) -> !m
  %2 = oar.launch @host(%0, %w) {oar.fallback} : (!m, !m) -> !m
  %3 = oar.launch @chip(%2, %2) : (!m, !m) -> !m
  oar.update %s with %1 : !m
  return %0, %3 : !m, !m
}
