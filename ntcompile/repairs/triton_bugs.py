from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from triton.runtime import interpreter

from ntcompile._compat.overrides import patched
from ntcompile.repairs import repair


@repair("triton", fixed_by="3.7")
def with_run_time_loop_bounds() -> AbstractContextManager[None]:
    """The interpreter takes a loop's bound from its array in a way that NumPy 2.4 rejects."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patched(interpreter, _patch_lang_tensor=with_index)
