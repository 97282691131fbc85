"""Compile cases for a card that is not there, and print what came out as JSON.

Usage: compile_kernels.py CAPABILITY CASE:DTYPE...  Triton must not be interpreting.
"""

import json
import sys

import torch
from kernel_cases import CASES

import ntcompile.lowerings  # noqa: F401
from ntcompile.runtime import DeviceInfo, Plan, choose

CARDS = {
    "80": DeviceInfo("A100", arch=80, num_sms=108, shared_memory=166912),
    "86": DeviceInfo("A10", arch=86, num_sms=72, shared_memory=101376),
    "90": DeviceInfo("H100", arch=90, num_sms=132, shared_memory=232448),
}
FEATURES = ("wgmma", "mma.sync", "cp.async.bulk.tensor", "griddepcontrol", "evict_first", ".f64")

if __name__ == "__main__":
    gpu = CARDS[sys.argv[1]]
    for argument in sys.argv[2:]:
        case, dtype = argument.split(":")
        call = CASES[case](getattr(torch, dtype))
        for binary in choose(gpu, call, Plan.compile, force=True)[1]:
            ptx = binary.asm["ptx"]
            facts = {
                "case": argument,
                "kernel": binary.name,
                "fits": binary.metadata.shared <= gpu.shared_memory,
                "uses": [feature for feature in FEATURES if feature in ptx],
            }
            print(json.dumps(facts), flush=True)
