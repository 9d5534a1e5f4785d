"""Neural network functions, with the names, arguments and results of `torch.nn.functional`."""

import typing as _typing

from tdsl.lang import unsupported as _unsupported
from tdsl.nn import convolution, grouped, layers, losses, pooling, resampling
from tdsl.nn.convolution import *  # noqa: F403
from tdsl.nn.dropout import dropout
from tdsl.nn.grouped import *  # noqa: F403
from tdsl.nn.layers import *  # noqa: F403
from tdsl.nn.losses import *  # noqa: F403
from tdsl.nn.pooling import *  # noqa: F403
from tdsl.nn.resampling import *  # noqa: F403

if not _typing.TYPE_CHECKING:
    _PARTS = (convolution, grouped, layers, losses, pooling, resampling)
    __all__ = ["dropout", *(name for part in _PARTS for name in part.__all__)]


def __getattr__(name: str) -> _typing.Any:
    return _unsupported.missing(__name__, name)
