"""Compile the variants in parallel, and link them with the entry points."""

from __future__ import annotations

import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from ntcompile._compat.ninetoothed_aot import CUDA_HEADERS, driver_folders, emit_cpp
from ntcompile.errors import UsageError
from ntcompile.tools.c_library.variants import Grid, Variant

_SOURCES = Path(__file__).parent
_ARCHS = (80, 86, 87, 89, 90, 100, 103, 120, 121)


def _compiler() -> list[str]:
    name = os.environ.get("CXX", "c++")
    if shutil.which(name) is None:
        raise UsageError(f"there is no C++ compiler {name}: install one, or name it in CXX")
    return [name, "-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-w", f"-I{CUDA_HEADERS}"]


def _compile(variant: Variant, scratch: Path, arch: int) -> list[Path]:
    """The variant's object files."""
    folder = scratch / variant.name
    folder.mkdir()
    kernel, config, shapes = variant.definition()
    types = {operand: variant.type_of(operand) for operand in shapes}
    emit_cpp(
        *kernel.arranged(config, tuple(shapes.items()), types),
        folder,
        arch,
        variant.aligned,
        kernel_name=variant.name,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    subprocess.run([*_compiler(), "-c", *folder.glob("*.cpp")], cwd=folder, check=True)
    return list(folder.glob("*.o"))


def _table(variants: list[Variant]) -> str:
    includes = [f'#include "{variant.name}/{variant.name}.h"' for variant in variants]
    rows = [
        f'{{"{v.op}", {{{", ".join(map(str, v.parameters))}}}, (void *)launch_{v.name}}}'
        for v in variants
    ]
    return "\n".join([*includes, f"#define NTCOMPILE_KERNELS {', '.join(rows)}", ""])


def build(folder: Path, grid: Grid, arch: int | None, jobs: int) -> list[Path]:
    """The header and the library, which replace older ones only once both are complete."""
    compiler = _compiler()
    if arch is None and not torch.cuda.is_available():
        raise UsageError("there is no GPU to build for: name one with --arch, as in --arch 90")
    arch = arch or int("".join(map(str, torch.cuda.get_device_capability())))
    if arch not in _ARCHS:
        raise UsageError(f"the architecture is one of {_ARCHS}, not {arch}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        workspace = tempfile.TemporaryDirectory(dir=folder)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None

    variants = grid.variants()
    context = multiprocessing.get_context("spawn")
    with workspace as name, ProcessPoolExecutor(min(jobs, len(variants)), context) as pool:
        scratch, objects = Path(name).resolve(), []
        work = functools.partial(_compile, scratch=scratch, arch=arch)
        for done, files in enumerate(pool.map(work, variants), 1):
            print(f"compiled {done} of {len(variants)} kernels", file=sys.stderr)
            objects += files

        (scratch / "kernels.inc").write_text(_table(variants))
        header = Path(shutil.copy(_SOURCES / "ntcompile.h", scratch))
        library = scratch / "libntcompile.so"
        # Without a driver here, the program that uses the library links one.
        driver = [
            flag for path in driver_folders()[:1] for flag in (f"-L{path}", "-l:libcuda.so.1")
        ]
        inputs: list[Path | str] = [
            f"-I{scratch}",
            _SOURCES / "entry_points.cpp",
            *objects,
            *driver,
        ]
        subprocess.run([*compiler, "-shared", "-o", library, *inputs], check=True)
        return [file.replace(folder / file.name) for file in (header, library)]
