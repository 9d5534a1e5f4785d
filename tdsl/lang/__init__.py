"""What users write: tensors, operations and transformations."""

import sys
from typing import TYPE_CHECKING

from tdsl.lang import autodiff, control, creation, elementwise, indexing, linalg, manipulation, reductions
from tdsl.lang.annotations import floating
from tdsl.lang.autodiff import *  # noqa: F403
from tdsl.lang.control import *  # noqa: F403
from tdsl.lang.creation import *  # noqa: F403
from tdsl.lang.elementwise import *  # noqa: F403
from tdsl.lang.indexing import *  # noqa: F403
from tdsl.lang.linalg import *  # noqa: F403
from tdsl.lang.manipulation import *  # noqa: F403
from tdsl.lang.pytree import tree_leaves, tree_map
from tdsl.lang.reductions import *  # noqa: F403
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import hooks

_PARTS = (autodiff, control, creation, elementwise, indexing, linalg, manipulation, reductions)
if not TYPE_CHECKING:  # which would take a computed list for an empty one
    __all__ = ["Tensor", "floating", "tree_leaves", "tree_map", *(x for one in _PARTS for x in one.__all__)]
hooks.language = sys.modules[__name__]
