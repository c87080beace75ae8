from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

# Name, dtype, shape, whether it is optional, and example shape.
_Description: TypeAlias = tuple[str, str, tuple[int | str, ...], bool, tuple[int, ...]]

class Error(Exception): ...

class Model:
    def __init__(
        self, path: bytes, device: bytes | None, threads: int, weights: bytes | None
    ) -> None: ...
    @property
    def inputs(self) -> list[_Description]: ...
    @property
    def outputs(self) -> list[_Description]: ...
    @property
    def has_state(self) -> bool: ...
    @property
    def max_length(self) -> int: ...
    def section(self, name: str, /) -> bytes | None: ...

class GpuTensor:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...

# Each input is a NumPy array, a DLPack capsule, or None when it is left out. With one on
# a GPU, each output is a GpuTensor instead.
class Context:
    def __init__(self, model: Model, /) -> None: ...
    def run(self, inputs: list[object], /) -> list[NDArray[Any]]: ...
    def generate(
        self,
        prompt: NDArray[Any],
        mask: NDArray[Any] | None,
        max_new_tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int,
        receive: Callable[[list[int]], object],
        /,
    ) -> None: ...
    def profile(self, inputs: list[object], /) -> list[tuple[str, str, float]]: ...

def read_parameters(table: bytes, path: bytes, /) -> list[bytearray | None]: ...
def read_sections(path: bytes, /) -> dict[str, bytes]: ...
