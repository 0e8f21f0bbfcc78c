"""Token gathering for mixture-of-experts layers."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .gather import gather_scale_dense_tokens

__all__ = ["build_info", "check_errors", "gather_scale_dense_tokens", "self_test"]
