"""The constants of the cost model. They are assumptions, and docs/sharding.md lists them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """Of one device, for each second."""

    # Operations on operands of 32 bits or more, and on narrower ones.
    wide_flops: float
    narrow_flops: float
    memory_bytes: float
    # What it can send to the others.
    link_bytes: float
    # The seconds that any collective takes besides.
    latency: float
    # What it can copy to or from the host's memory, or None if that is its own.
    host_bytes: float | None

    def compute(self, flops: float, is_wide: bool, moved_bytes: float) -> float:
        peak = self.wide_flops if is_wide else self.narrow_flops
        return max(flops / peak, moved_bytes / self.memory_bytes)

    def collective(self, kind: str, larger_side: float, devices: int) -> float:
        share = 1 if kind == "permute" else 1 - 1 / devices
        return self.latency + larger_side * share * (1 + (kind == "all_reduce")) / self.link_bytes


_CPU = Rates(50e9, 50e9, 10e9, 4e9, 10e-6, None)
_GPUS = {
    "sm_80": Rates(20e12, 310e12, 2.0e12, 300e9, 10e-6, 25e9),
    "sm_90": Rates(67e12, 990e12, 3.3e12, 450e9, 10e-6, 50e9),
    "sm_100": Rates(75e12, 2200e12, 8.0e12, 900e9, 10e-6, 50e9),
    "sm_120": Rates(100e12, 210e12, 1.8e12, 60e9, 20e-6, 50e9),
}


def rates_of(target: str) -> Rates:
    """`simt` gets the plans of the GPU that it stands for."""
    device, _, variant = target.partition(":")
    return _CPU if device == "cpu" else _GPUS.get(variant, _GPUS["sm_90"])
