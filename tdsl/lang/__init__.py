"""What users write: tensors, operations and transformations."""

import sys
from typing import TYPE_CHECKING

from tdsl.lang import (
    associative,
    autodiff,
    control,
    creation,
    einops_backend,
    elementwise,
    foreign,
    indexing,
    linalg,
    manipulation,
    namespace,
    reductions,
    sorting,
    transforms,
)
from tdsl.lang.annotations import floating
from tdsl.lang.associative import *  # noqa: F403
from tdsl.lang.autodiff import *  # noqa: F403
from tdsl.lang.control import *  # noqa: F403
from tdsl.lang.creation import *  # noqa: F403
from tdsl.lang.elementwise import *  # noqa: F403
from tdsl.lang.foreign import *  # noqa: F403
from tdsl.lang.indexing import *  # noqa: F403
from tdsl.lang.linalg import *  # noqa: F403
from tdsl.lang.manipulation import *  # noqa: F403
from tdsl.lang.namespace import *  # noqa: F403
from tdsl.lang.pytree import tree_leaves, tree_map
from tdsl.lang.reductions import *  # noqa: F403
from tdsl.lang.sorting import *  # noqa: F403
from tdsl.lang.tensor import Tensor
from tdsl.lang.trace import hooks
from tdsl.lang.transforms import *  # noqa: F403

_PARTS = [associative, autodiff, control, creation, elementwise, foreign, indexing]
_PARTS += [linalg, manipulation, namespace, reductions, sorting, transforms]
if not TYPE_CHECKING:  # which would take a computed list for an empty one
    __all__ = ["Tensor", "floating", "tree_leaves", "tree_map", *(x for one in _PARTS for x in one.__all__)]
hooks.language = sys.modules[__name__]
einops_backend.register()
