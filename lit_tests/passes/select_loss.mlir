// RUN: oarlock opt %s --select-loss | FileCheck %s

// The output that is named so is the loss, and it is returned wide.
// CHECK-LABEL: @forward
// CHECK-SAME: -> (tensor<f32> {oar.name = "loss"})
// CHECK-NEXT: %[[LOSS:.*]] = oar.cast %arg1
// CHECK-NEXT: return %[[LOSS]]
module attributes {oar.training = "{\"optimizer\": {\"name\": \"sgd\"}}"} {
  func.func @forward(%logits: tensor<4xbf16>, %loss: tensor<bf16>)
      -> (tensor<4xbf16> {oar.name = "logits"}, tensor<bf16> {oar.name = "loss"}) {
    return %logits, %loss : tensor<4xbf16>, tensor<bf16>
  }
}
