// RUN: oarlock opt %s --derive-step | FileCheck %s
// RUN: oarlock opt %s --derive-step --hoist-weights --form-kernels --plan-memory \
// RUN:   | FileCheck %s --check-prefix=PLAN

!ids = tensor<?x?xi64, #oar.sizes<batch, seq>>
!new = tensor<?x?x8xf32, #oar.sizes<batch, seq, 8>>
!old = tensor<?x?x8xf32, #oar.sizes<batch, past, 8>>
!all = tensor<?x?x8xf32, #oar.sizes<batch, past + seq, 8>>
!narrow = tensor<?x?x8xbf16, #oar.sizes<batch, past + seq, 8>>
!w = tensor<8x8xf32>

module attributes {oar.generation = "{\"max_length\": 64}"} {
oar.dim batch from 1 to 4 example 1
oar.dim seq from 1 to 64 example 8
oar.dim past from 0 to 64 example 8

// The plain call has no past, and counts its own positions.
// CHECK-LABEL: @forward
// CHECK-SAME: (%arg0: tensor<?x?x8xf32, #oar.sizes<batch, seq, 8>> {oar.name = "x"}) ->
// CHECK-NOT: {{past|concat}}
// CHECK: oar.iota
// CHECK-NOT: {{past|concat}}

// The step rounds what it stores, and multiplies only the last token.
// CHECK-LABEL: @step
// CHECK-SAME: %arg2: tensor<?x?x8xbf16, #oar.sizes<past + seq, batch, 8>>
// CHECK-SAME: -> (tensor<?x8xf32, #oar.sizes<batch, 8>> {oar.name = "logits"})
// CHECK-NEXT: oar.cast %arg0
// CHECK-NEXT: %[[ROWS:.*]] = oar.transpose
// CHECK-NEXT: oar.append %[[ROWS]] to %arg2
// CHECK-NOT: oar.concat
// CHECK: oar.matmul {{.*}} -> tensor<?x1x8xf32, #oar.sizes<batch, 1, 8>>

// Both read one prepared weight. The rows go straight to the cache, and not to the arena.
// PLAN-LABEL: @prepare
// PLAN-SAME: -> (tensor<8x8xf32> {oar.name = "w#prepared0"})
// PLAN-LABEL: @forward
// PLAN: oar.weight "w#prepared0"
// PLAN-LABEL: @step
// PLAN: %[[ROWS:.*]] = oar.launch @{{.*}}(%arg0) :
// PLAN-NEXT: oar.append %[[ROWS]] to %arg2
// PLAN: oar.weight "w#prepared0"
func.func @forward(
    %x: !new {oar.name = "x"}, %positions: !ids {oar.name = "position_ids"},
    %cache: !old {oar.name = "cache.0"}
) -> (!new {oar.name = "logits"}, !ids {oar.name = "positions"}) {
  %0 = oar.concat %cache, %x along 1 : !old, !new -> !all
  %1 = oar.cast %0 : !all -> !narrow
  %2 = oar.cast %1 : !narrow -> !all
  %3 = oar.add %2, %2 : !all
  %4 = oar.reduce sum %3 over [1] : !all -> tensor<?x8xf32, #oar.sizes<batch, 8>>
  %5 = oar.broadcast %4 to [0, 2] : tensor<?x8xf32, #oar.sizes<batch, 8>> -> !new
  %6 = oar.add %5, %x : !new
  %w = oar.weight "w" : !w
  %7 = oar.exp %w : !w
  %8 = oar.matmul %6, %7 : (!new, !w) -> !new
  return %8, %positions : !new, !ids
}
}
