"""Small networks that draft a model's next tokens from its hidden states, in plain PyTorch."""

from ntcompile.heads.base import DraftHead
from ntcompile.heads.eagle3 import Eagle3Head
from ntcompile.heads.mtp_sources import mtp_head

__all__ = ["DraftHead", "Eagle3Head", "mtp_head"]
