// RUN: oarlock opt %s --split-input-file --verify-diagnostics

npu.kernel @unknown ["n"] {
  // expected-error @+1 {{uses m, which is in no register}}
  %0 = npu.load buffer 0 offset <0> strides <1, 1> extents <min(n, 32), min(m, 32)>
}

// -----

npu.kernel @shadowed ["n"] {
  // expected-error @+1 {{counts n, which is in use}}
  npu.loop "n" to <4> step 1 {}
}

// -----

npu.kernel @flat [] {
  // expected-error @+1 {{with two sizes}}
  %0 = npu.load buffer 0 offset <0> strides <1> extents <32, 32>
}
