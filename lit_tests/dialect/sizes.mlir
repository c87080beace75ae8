// RUN: oarlock opt %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: oar.dim seq from 1 to 512 example 128
oar.dim seq from 1 to 512 example 128

// CHECK-LABEL: @canonical
// CHECK-SAME: sum = #oar.sizes<2*seq + 2, 2*seq + 2, 0>
func.func private @canonical() attributes {sum = #oar.sizes<2*(seq + 1), seq + 2 + seq, a*b - b*a>}

// CHECK-LABEL: @products
// CHECK-SAME: #oar.sizes<a*a - b*b, batch*past + batch*seq, -a + 3>
func.func private @products() attributes {x = #oar.sizes<(a + b)*(a - b), (seq + past)*batch, 3 + -a>}

// CHECK-LABEL: @exact_division
// CHECK-SAME: #oar.sizes<2*n + 1, batch, 4*b, -3>
func.func private @exact_division() attributes {
  x = #oar.sizes<floordiv(4*n + 3, 2), floordiv(batch*past + batch*seq, past + seq), floordiv(8*a*b, 2*a), floordiv(-11, 4)>}

// CHECK-LABEL: @inexact_division
// CHECK-SAME: #oar.sizes<floordiv(n + 1, 2) - 1, floordiv(n, 2), floordiv(n + 3, 4), floordiv(a, b)>
func.func private @inexact_division() attributes {
  x = #oar.sizes<floordiv(n - 1, 2), floordiv(2*n + 1, 4), floordiv(floordiv(n + 1, 2) + 1, 2), floordiv(a*c, b*c)>}

// CHECK-LABEL: @extrema
// CHECK-SAME: #oar.sizes<n, n + 1, min(8, n), min(8, n)>
func.func private @extrema() attributes {x = #oar.sizes<min(n, n + 1), max(n, n + 1), min(n, 8), min(8, n)>}

// -----
// expected-error @+1 {{overflows 64 bits or divides by zero}}
func.func private @f() attributes {x = #oar.sizes<floordiv(n, 0)>}

// -----
// expected-error @+1 {{overflows 64 bits or divides by zero}}
func.func private @f() attributes {x = #oar.sizes<4611686018427387904*n*2>}

// -----
// expected-error @+1 {{expected floordiv, min or max, but got 'ceil'}}
func.func private @f() attributes {x = #oar.sizes<ceil(n, 2)>}
