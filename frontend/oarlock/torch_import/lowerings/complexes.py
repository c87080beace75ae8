"""ATen's ops that make and take apart complex numbers, and which of the others take them."""

from __future__ import annotations

from mlir import ir

from oarlock.op_builders import arithmetic, complexes, views
from oarlock.torch_import.lowerings.table import lower, lowers, take_complex
from oarlock_dialects.complexes import from_pairs, to_pairs

lower("view_as_complex view_as_complex_copy", from_pairs)
lower("view_as_real view_as_real_copy", to_pairs)
lower("complex", complexes.from_parts)
lower("polar", complexes.polar)
lower("real prims::real", complexes.real)
lower("imag prims::imag", complexes.imag)
lower("conj _conj _conj_copy conj_physical _conj_physical prims::conj", complexes.conj)
lower("_neg_view _neg_view_copy", arithmetic.neg)


@lowers("mH adjoint matrix_H")
def _adjoint(value: ir.Value) -> ir.Value:
    return complexes.conj(views.swap_axes(value, -1, -2))


# A lowering that was written for real numbers may build without an error and yet be wrong for
# complex ones, as by squaring where it should multiply by the conjugate. So each is listed.
take_complex(
    "view_as_complex view_as_real complex polar real imag conj _conj conj_physical _conj_physical "
    "_neg_view angle abs sgn mH adjoint matrix_H resolve_conj resolve_neg"
)
take_complex(
    "add sub rsub mul div neg reciprocal square pow sqrt rsqrt exp log sin cos tan tanh sigmoid "
    "eq ne isnan isinf isfinite logical_not logical_and logical_or logical_xor where masked_fill "
    "to _to_copy convert_element_type type_as copy clone contiguous alias detach lift_fresh "
    "positive view_of"
)
take_complex(
    "view reshape _unsafe_view view_as reshape_as flatten collapse_view unflatten unsqueeze "
    "squeeze expand expand_as broadcast_to broadcast_in_dim permute transpose swapaxes swapdims t "
    "numpy_T mT movedim slice narrow select flip rev split split_with_sizes unsafe_split "
    "unsafe_split_with_sizes chunk unsafe_chunk unbind repeat tile repeat_interleave unfold "
    "diagonal cat concat concatenate stack roll tril triu pad constant_pad_nd reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d "
    "as_strided"
)
take_complex(
    "embedding index _unsafe_index index_select gather take index_put _unsafe_index_put put "
    "index_add index_copy index_fill masked_scatter scatter scatter_add select_scatter "
    "slice_scatter diagonal_scatter as_strided_scatter"
)
take_complex(
    "full full_like new_full fill ones ones_like new_ones zeros zeros_like new_zeros zero empty "
    "empty_like new_empty empty_strided empty_permuted new_empty_strided scalar_tensor eye"
)
take_complex(
    "sum mean var std var_mean std_mean cumsum any all linalg_vector_norm norm matmul mm bmm mv "
    "dot vdot addmm addmv addbmm baddbmm linear einsum conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d conv_transpose3d convolution shard"
)
take_complex("_fft_c2c _fft_r2c _fft_c2r fft_fftshift fft_ifftshift")
for family in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    take_complex(f"fft_{family} fft_{family}2 fft_{family}n")
