"""Has OpenBLAS do a model's matrix products. On Debian it needs libopenblas0-pthread.

Run it, or give it to the command line: oarlock compile MODEL --kernels examples/openblas.py
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import oarlock

ROW_MAJOR, NO_TRANSPOSE = 101, 111


def sgemm_arguments(a: Any, b: Any, c: Any) -> list[Any]:
    k, n = b.shape
    m = a.size // k
    return [ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, m, n, k, 1.0, a, k, b, n, 0.0, c, n]


KERNELS = [
    oarlock.Kernel(
        "oar.matmul",
        when=lambda a, b, c: b.ndim == 2,
        library="openblas",
        function="""void cblas_sgemm(int order, int transpose_a, int transpose_b,
            int m, int n, int k, float alpha, const float *a, int lda,
            const float *b, int ldb, float beta, float *c, int ldc)""",
        arguments=sgemm_arguments,
        sharding="...k,kn->...n",
    )
]


def main() -> None:
    random = np.random.default_rng(0)
    up = random.standard_normal((256, 1024), np.float32) / 16
    down = random.standard_normal((1024, 256), np.float32) / 32

    def mlp(x: oarlock.Tensor) -> oarlock.Tensor:
        return x + oarlock.relu(x @ up) @ down

    example, rows = np.zeros((8, 256), np.float32), oarlock.Dim("rows", min=1, max=4096)
    artifact = oarlock.compile(mlp, (example,), dynamic_shapes=({0: rows},), kernels=KERNELS)
    for kernel in artifact.summary()["custom_kernels"]:
        print(f"{kernel['op']} is {kernel['function']} of {kernel['library']}")

    x = random.standard_normal((100, 256), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder, "mlp.oar"))
        result = oarlock.load(Path(folder, "mlp.oar"))(x)
    expected = x + np.maximum(x.astype(np.float64) @ up, 0) @ down
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)
    print(f"Largest error against NumPy in float64: {np.abs(result - expected).max():.1e}")


if __name__ == "__main__":
    main()
