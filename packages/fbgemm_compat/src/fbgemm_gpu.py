"""oprack, under FBGEMM's name.

FBGEMM's own `fbgemm_gpu` is a folder, so the two can be installed side by side.
"""

import sys

from oprack.fbgemm_compat._aliases import alias_ops
from oprack.fbgemm_compat._submodules import provide_submodules
from oprack.fbgemm_compat._torchscript import convert_while_loading

__version__ = "1.8.0+oprack"  # The release whose names these are.
open_source = True

alias_ops()
provide_submodules(sys.modules[__name__])
convert_while_loading()
