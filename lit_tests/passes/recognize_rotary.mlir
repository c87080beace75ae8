// RUN: oarlock opt %s --recognize-rotary | FileCheck %s

!m = tensor<3x8xf32>
!half = tensor<3x4xf32>

// CHECK-LABEL: @rotary
// CHECK-NEXT: oar.rotary %arg0, %arg1, %arg2
// CHECK-NEXT: return
func.func @rotary(%x: !m, %cos: !m, %sin: !m) -> !m {
  %a = oar.slice %x from [0, 0] by [1, 1] : !m -> !half
  %b = oar.slice %x from [0, 4] by [1, 1] : !m -> !half
  %0 = oar.neg %b : !half
  %1 = oar.concat %0, %a along 1 : !half, !half -> !m
  %2 = oar.mul %sin, %1 : !m
  %3 = oar.mul %x, %cos : !m
  %4 = oar.add %2, %3 : !m
  return %4 : !m
}

// CHECK-LABEL: @halves_not_swapped
// CHECK-NOT: oar.rotary
func.func @halves_not_swapped(%x: !m, %cos: !m, %sin: !m) -> !m {
  %a = oar.slice %x from [0, 0] by [1, 1] : !m -> !half
  %b = oar.slice %x from [0, 4] by [1, 1] : !m -> !half
  %0 = oar.neg %a : !half
  %1 = oar.concat %0, %b along 1 : !half, !half -> !m
  %2 = oar.mul %1, %sin : !m
  %3 = oar.mul %x, %cos : !m
  %4 = oar.add %3, %2 : !m
  return %4 : !m
}
