"""Neural network functions, with the names, arguments and results of `torch.nn.functional`."""

import typing as _typing

from tdsl.lang import unsupported as _unsupported
from tdsl.nn import convolution, layers, losses, pooling
from tdsl.nn.convolution import *  # noqa: F403
from tdsl.nn.dropout import dropout
from tdsl.nn.layers import *  # noqa: F403
from tdsl.nn.losses import *  # noqa: F403
from tdsl.nn.pooling import *  # noqa: F403

if not _typing.TYPE_CHECKING:
    __all__ = ["dropout", *convolution.__all__, *layers.__all__, *losses.__all__, *pooling.__all__]


def __getattr__(name: str) -> _typing.Any:
    return _unsupported.missing(__name__, name)
