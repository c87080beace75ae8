// RUN: oarlock opt %s --split-input-file --verify-diagnostics

func.func @f() {
  // expected-error @+1 {{attribute 'sender' failed to satisfy constraint}}
  %0 = oar.recv over {pp} from -1 to 0 channel 0 : tensor<4xf32>
  return
}

// -----
func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{all of {first, result} have same type}}
  %0 = "oar.running"(%x) : (tensor<4xf32>) -> tensor<3xf32>
  return
}

// -----
func.func @f(%x: tensor<4xf32>) {
  // expected-error @+1 {{attribute 'index' failed to satisfy constraint}}
  %0 = oar.instance -1 of %x : tensor<4xf32>
  return
}
