"""The properties of the device that tile choices depend on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from ntcompile.ops.devices import INTERPRETED, REQUIREMENT, runs_on
from ntcompile.runtime.config import Config

ConfigType = TypeVar("ConfigType", bound=Config)


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    name: str
    # The compute capability, as in sm_90.
    arch: int
    num_sms: int
    shared_memory: int
    tf32: bool = False
    # Measured replacements for default config fields, by the launch's name.
    tuning: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    # The interpreter has no instructions of a GPU's own.
    interpreted: bool = False
    # Whether a program takes as long for a small tile as for a large one.
    is_coarse: bool = False

    @property
    def has_fp8(self) -> bool:
        return self.arch >= 89 and not self.interpreted

    @property
    def has_float64_mma(self) -> bool:
        """Tensor cores that are as fast in float64 as the other cores are in float32."""
        return self.arch in (80, 90)

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch."""
        return self.arch >= 90 and not self.interpreted

    @property
    def has_tma(self) -> bool:
        return self.arch >= 90

    @property
    def has_async_mma(self) -> bool:
        """Tensor cores that read shared memory while their warps go on: wgmma or tcgen05."""
        return 90 <= self.arch < 120

    @property
    def has_wgmma(self) -> bool:
        return self.has_async_mma and not self.has_tensor_memory

    @property
    def has_tensor_memory(self) -> bool:
        return 100 <= self.arch < 120

    def coarsened(self, block: int, larger: int) -> int:
        """A tile's rows. A coarse device runs the same tiles, but several in one program."""
        return max(block, larger) if self.is_coarse else block

    def tuned(self, launch: str, default: ConfigType) -> ConfigType:
        """`launch` is a name that no other launch of the same plan has."""
        changes: Any = self.tuning.get(launch, {})
        return dataclasses.replace(default, launch=launch, **changes)


# A small H100, so that tests without a GPU choose tiles as a real one does.
INTERPRETER = DeviceInfo("interpreter", 90, 2, 232448, interpreted=True, is_coarse=True)


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def device_info(device: torch.device) -> DeviceInfo:
    if INTERPRETED:
        return INTERPRETER
    if not runs_on(device):
        raise RuntimeError(f"ntcompile's kernels cannot run on {device}: {REQUIREMENT}")
    properties: Any = torch.cuda.get_device_properties(device)
    return DeviceInfo(
        properties.name,
        arch=10 * properties.major + properties.minor,
        num_sms=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
        tf32=tf32_allowed(),
    )
