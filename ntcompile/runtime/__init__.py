"""Choose a way to run each call, and build, cache and launch its kernels."""

from ntcompile.runtime import user_kernels  # It registers their op.
from ntcompile.runtime.arguments import has_aligned_rows
from ntcompile.runtime.candidates import LAST_RESORT, LOWERINGS, Candidates, choose, plans
from ntcompile.runtime.config import Config
from ntcompile.runtime.device import DeviceInfo, tf32_allowed
from ntcompile.runtime.kernel import Kernel, Launch, Operands, Steps, TorchCall
from ntcompile.runtime.library import Library
from ntcompile.runtime.plan import Plan
from ntcompile.runtime.preview import library_reason
from ntcompile.runtime.registry import IMPLEMENTATIONS, lowers
from ntcompile.runtime.specialise import Symbol
