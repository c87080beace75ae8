// RUN: oarlock opt %s --request-gradients | FileCheck %s --check-prefix=REQUEST
// RUN: oarlock opt %s --request-gradients --differentiate --apply-optimizer | FileCheck %s

// REQUEST: %[[STATE:.*]] = oar.state "trained" {oar.trained} : tensor<4xf32>
// REQUEST: %[[VARIABLE:.*]] = oar.variable 0 of %[[STATE]]
// REQUEST: oar.weight "frozen"
// REQUEST: %[[GRADIENT:.*]] = oar.gradient(%[[LOSS:.*]]) times({{.*}}) by %[[VARIABLE]]
// REQUEST: return %[[LOSS]], %[[GRADIENT]]

// The parameter keeps its value unless the gradients' norm is finite.
// CHECK: {oar.name = "loss"}, tensor<f32> {oar.name = "gradient_norm"}
// CHECK: %[[STATE:.*]] = oar.state "trained"
// CHECK: oar.state "#learning_rate"
// CHECK: %[[NORM:.*]] = oar.sqrt
// CHECK: %[[FINITE:.*]] = oar.compare lt %[[NORM]]
// CHECK: %[[NEW:.*]] = oar.sub %[[STATE]]
// CHECK: %[[WHEN:.*]] = oar.broadcast %[[FINITE]]
// CHECK: %[[KEPT:.*]] = oar.select %[[WHEN]], %[[NEW]], %[[STATE]]
// CHECK: oar.update %[[STATE]] with %[[KEPT]]
!v = tensor<4xf32>
module attributes {oar.training = "{\"optimizer\": {\"name\": \"sgd\", \"frozen\": [\"frozen\"]}}"} {
  func.func @forward() -> tensor<f32> {
    %0 = oar.weight "trained" : !v
    %1 = oar.weight "frozen" : !v
    %2 = oar.mul %0, %1 : !v
    %3 = oar.reduce sum %2 over [0] : !v -> tensor<f32>
    return %3 : tensor<f32>
  }
}
