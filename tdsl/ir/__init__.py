"""The data that every stage shares, and its NumPy meaning."""

from tdsl.ir import grouped, routines, sorting
from tdsl.ir import primitives as prims
from tdsl.ir.dtypes import DType, Spec
from tdsl.ir.graph import Graph, Node, ancestors
from tdsl.ir.hints import Hints, bucket
from tdsl.ir.location import Location, at, here
from tdsl.ir.sizes import Shape, Size, Sizes, Sym

__all__ = ["DType", "Graph", "Hints", "Location", "Node", "Shape", "Size", "Sizes", "Spec", "Sym"]
__all__ += ["ancestors", "at", "bucket", "grouped", "here", "prims", "routines", "sorting"]
