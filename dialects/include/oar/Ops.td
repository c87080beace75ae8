// Every op of the dialect, by family.
include "oar/ProgramOps.td"
include "oar/ElementwiseOps.td"
include "oar/ViewOps.td"
include "oar/IndexingOps.td"
include "oar/ReductionOps.td"
include "oar/ContractionOps.td"
include "oar/FusedOps.td"
include "oar/KernelOps.td"
