"""What each of the fuzzer's processes does."""

import faulthandler
import logging
import os
import traceback
import warnings
from collections import Counter

import torch

_PATIENCE = 900


def run(seed):
    from fuzz_generation.sequence import Sequence  # Triton reads its setting when it is imported.

    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    sequence = Sequence(seed)
    try:
        sequence.run()
    except Exception:
        log = "\n".join(sequence.log)
        print(f"seed {seed} failed\n{log}\n{traceback.format_exc(limit=-6)}", flush=True)
        return Counter(failed=1)
    return sequence.counts + Counter({"passed": 1, sequence.mode: 1})


def start():
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
