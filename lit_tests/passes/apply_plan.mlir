// RUN: oarlock opt %s --apply-plan | FileCheck %s

!m = tensor<8x8xf32>

// CHECK: oar.weight "layer.weight" {oar.sharding = #oar.sharding<[{}, {tp}]>}
// CHECK-NEXT: oar.matmul %arg0, %0 :
// CHECK-NEXT: oar.matmul %1, %0 {oar.sharding = #oar.sharding<[{tp}, {}]>}
module attributes {oar.plan = "{\"version\": 1, \"mesh\": {\"tp\": 2}, \"shardings\": {\"*.weight\": [null, \"tp\"]}, \"constraints\": {\"forward\": {\"layer:matmul#2\": [\"tp\", null]}}}"} {
  oar.axis tp size 2
  func.func @forward(%x: !m) -> !m {
    %w = oar.weight "layer.weight" : !m
    %0 = oar.matmul %x, %w : (!m, !m) -> !m loc("layer"("aten.mm"))
    %1 = oar.matmul %0, %w : (!m, !m) -> !m loc("layer"("aten.mm"))
    return %1 : !m
  }
}
