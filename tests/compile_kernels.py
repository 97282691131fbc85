"""Compile cases for GPUs that are not there, and print what came out as JSON.

Usage: compile_kernels.py ARCH[,ARCH...] CASE:DTYPE...  Triton must not be interpreting.
"""

import json
import sys
import warnings

import torch
from descriptors import lost_descriptors
from kernel_cases import CASES

import ntcompile.lowerings  # noqa: F401
from ntcompile.errors import FallbackWarning
from ntcompile.runtime import DeviceInfo, Plan, choose

GPUS = {
    80: DeviceInfo("A100", arch=80, num_sms=108, shared_memory=166912),
    86: DeviceInfo("A10", arch=86, num_sms=72, shared_memory=101376),
    89: DeviceInfo("L40S", arch=89, num_sms=142, shared_memory=101376),
    90: DeviceInfo("H100", arch=90, num_sms=132, shared_memory=232448),
    100: DeviceInfo("B200", arch=100, num_sms=148, shared_memory=232448),
    120: DeviceInfo("RTX 5090", arch=120, num_sms=170, shared_memory=101376),
}
FEATURES = (
    "wgmma",
    "mma.sync",
    "cp.async.cg",
    "cp.async.bulk.tensor",
    "griddepcontrol",
    "evict_first",
    ".f64",
)

if __name__ == "__main__":
    warnings.simplefilter("error", FallbackWarning)
    for argument in sys.argv[2:]:
        case, dtype = argument.split(":")
        call = CASES[case](getattr(torch, dtype))
        for gpu in (GPUS[int(arch)] for arch in sys.argv[1].split(",")):
            plan, binaries = choose(gpu, call, Plan.compile, force=True)
            for binary in binaries:
                facts = {
                    "case": argument,
                    "arch": gpu.arch,
                    "kernel": binary.name,
                    "rank": plan.rank,
                    "fits": binary.metadata.shared <= gpu.shared_memory,
                    "lost": lost_descriptors(binary.kernel) if "wgmma" in binary.asm["ptx"] else [],
                    "uses": [feature for feature in FEATURES if feature in binary.asm["ptx"]],
                }
                print(json.dumps(facts), flush=True)
