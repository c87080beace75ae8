import dataclasses
import math
from pathlib import Path

import cubins
import numpy as np
import pytest
from compiled import assert_close, loaded
from custom_declarations import bias_relu, kernel, normal

import oarlock
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_dialects.program import Program

SOURCE = Path(__file__).with_name("kernels.cu").read_text()
WEIGHT, BIAS = normal(13, 45, seed=1) / 4, normal(45, seed=2)
ROWS = ({0: oarlock.Dim("rows", min=0, max=1 << 40)},)
KERNELS = (
    kernel(
        "oar.matmul",
        "void tiled_product(const float *a, const float *b, float *c, int m, int n, int k)",
        lambda a, b, c: [a, b, c, *c.shape, b.shape[0]],
        cuda=SOURCE,
        blocks=lambda a, b, c: [(size + 7) // 8 for size in c.shape[::-1]],
        threads=(8, 8),
    ),
    kernel(
        "oar.softmax",
        "__global__ void softmax_rows(const float *x, float *y, int64_t columns)",
        lambda x, y: [x, y, x.shape[1]],
        cuda=SOURCE,
        blocks=lambda x, y: x.shape[0],
        threads=32,
    ),
    kernel(
        oarlock.Pattern(lambda x: x * oarlock.sigmoid(1.702 * x)),
        "void quick_gelu(const float *, const float *, float *, size_t, float)",
        lambda x, y: [x, None, y, x.size, 1.702],
        cuda=SOURCE,
        blocks=3,
        threads=32,
    ),
)


def model(x):
    y = oarlock.relu(x @ WEIGHT + BIAS) - 1
    return oarlock.softmax(oarlock.sigmoid(y * 1.702) * y, 1)


def model_in_numpy(x):
    y = np.maximum(x @ WEIGHT + BIAS, 0) - 1
    powers = np.exp(y / (1 + np.exp(-1.702 * y)))
    return powers / powers.sum(1, keepdims=True)


def test_cuda_runs_on_simt_beside_a_c_kernel_that_falls_back():
    with pytest.warns(UserWarning, match="oar.custom: bias_relu is a function of the C library"):
        artifact = oarlock.compile(
            model, (normal(4, 13),), None, ROWS, target="simt", kernels=[*KERNELS, bias_relu()]
        )
    assert artifact.summary()["kernel_origins"] == {"reused": 1, "overridden": 3, "fallen_back": 1}
    compiled = loaded(artifact)
    # With 700 rows there are more blocks than simt launches at once.
    for rows in (0, 1, 21, 700):
        assert_close(compiled(normal(rows, 13)), model_in_numpy(normal(rows, 13)))


def test_a_cubin_holds_the_users_code(tmp_path):
    program = trace(model, (normal(4, 13),), None, ROWS)
    text = pipeline.emit(program, "cuda:sm_90", "gpu", kernels=KERNELS)
    resumed = Program(Program.parse(text).module, program.weights)
    pipeline.compile_program(resumed, "cuda:sm_90", dump_dir=tmp_path)
    code = cubins.disassemble(tmp_path / "kernels.cubin")
    assert all(name in code["custom_0"] for name in ("LDS", "STS", "BAR.SYNC"))
    assert "MUFU.EX2" in code["custom_1"]
    assert all(name in code["custom_2"] for name in ("SHFL.DOWN", "SHFL.IDX"))


@pytest.mark.slow
def test_simt_reports_threads_that_return_before_a_barrier():
    early = kernel(
        "oar.exp",
        "void leaves_early(const float *, float *)",
        lambda x, y: [x, y],
        cuda=SOURCE,
        blocks=1,
        threads=32,
    )
    compiled = loaded(oarlock.compile(oarlock.exp, (normal(1),), target="simt", kernels=[early]))
    with pytest.raises(oarlock.Error, match="some threads return while others wait"):
        compiled(normal(1))


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("cpu", {}, "tiled_product is in CUDA, which this target cannot build"),
        (
            "cuda:sm_90",
            {"cuda": "\n__global__ void f() { oops; }"},
            r"tiled_product.cu\(2\): error",
        ),
        ("cuda:sm_90", {"threads": (64, 32)}, r"1 to 1024 threads, not \[64, 32, 1\]"),
        ("cuda:sm_90", {"threads": lambda a, b, c: a.shape[0]}, "a block needs static sizes"),
        ("cuda:sm_90", {"blocks": 1.5}, "blocks must be one to three sizes"),
    ],
)
def test_what_cannot_be_built_is_refused(target, changes, message):
    changed = dataclasses.replace(KERNELS[0], **changes)
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(
            lambda x: x @ WEIGHT, (normal(4, 13),), None, ROWS, target=target, kernels=[changed]
        )


UNARY = "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh floor ceil round rint trunc fabs"
# In CUDA, and in NumPy. `x` is a thread's own of the 32 values in `all`.
EXPRESSIONS = {
    **{
        f"{name}{suffix}(x)": getattr(np, name)
        for name in UNARY.split()
        for suffix in ("", "f")
    },
    **{
        f"{name}{suffix}(x, 0.7f)": lambda x, function=function: function(x, np.float32(0.7))
        for name, function in {
            "pow": np.power, "atan2": np.arctan2, "fmin": np.fmin, "fmax": np.fmax,
            "fmod": np.fmod, "copysign": np.copysign,
        }.items()
        for suffix in ("", "f")
    },
    "erff(x) + erf(x)": lambda x: 2 * np.vectorize(math.erf)(x),
    "fmaf(x, x, __logf(x)) * rsqrtf(x)": lambda x: (x * x + np.log(x)) / np.sqrt(x),
    "min(max(x, 0.5f), 1.0f)": lambda x: x.clip(0.5, 1),
    "min(x, INFINITY) * FACTORS[1]": lambda x: 3 * x,
    "__int_as_float(__float_as_int(x) | 1 << 31)": np.negative,
    "__uint_as_float(__float_as_uint(x) + (1 << 23))": lambda x: 2 * x,
    "__shfl_xor_sync(~0u, x, 5)": lambda x: x[np.arange(32) ^ 5],
    "__shfl_up_sync(~0u, x, 2)": lambda x: np.concatenate([x[:2], x[:-2]]),
    "__shfl_down_sync(~0u, x, 2)": lambda x: np.concatenate([x[2:], x[-2:]]),
    "((const float4 *)all)[1].y + make_int2(1, 2).y": lambda x: np.full(32, x[5] + 2),
    "(atomicAdd(&total, x), __syncwarp(), total / 32)": lambda x: np.full(32, x.mean()),
}  # fmt: skip


@pytest.mark.slow
def test_simt_has_the_documented_part_of_cuda():
    stores = "".join(f"y[{n} * 32 + threadIdx.z] = {text};" for n, text in enumerate(EXPRESSIONS))
    source = f"""
    __constant__ float FACTORS[] = {{2, 3}};
    __device__ __noinline__ float fetch(const float *__restrict__ all) {{
      return __ldg(all + threadIdx.z);
    }}
    __global__ void everything(const float *all, float *y) {{
      __shared__ __align__(16) float total;
      total = 0;
      __syncthreads();
      const float x = fetch(all);
      {stores}
    }}"""
    shape = (len(EXPRESSIONS), 32)
    everything = kernel(
        oarlock.Pattern(lambda x: oarlock.broadcast_to(-x, shape), [normal(32)]),
        "void everything(const float *, float *)",
        lambda x, y: [x, y],
        cuda=source,
        blocks=1,
        threads=(1, 1, 32),
    )
    x = np.linspace(0.1, 1.3, 32, dtype=np.float32)
    for target in ("cuda:sm_80", "simt"):
        artifact = oarlock.compile(
            lambda x: oarlock.broadcast_to(-x, shape), (x,), target=target, kernels=[everything]
        )
    for actual, (text, function) in zip(loaded(artifact)(x), EXPRESSIONS.items(), strict=True):
        np.testing.assert_allclose(actual, function(x), rtol=2e-6, atol=1e-6, err_msg=text)
