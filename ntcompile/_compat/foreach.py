"""Steps in place on many tensors, in few launches."""

from __future__ import annotations

import torch

copy, multiply, zero = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_zero_
