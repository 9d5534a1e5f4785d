"""For each function of ours, its twins in torch's `op_db`, and how their arguments are spelled here.

An adapter takes our function, then a sample's arguments under torch's names.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

import tdsl


class Twin(NamedTuple):
    #: Our name, as "sum" or "nn.relu".
    ours: str
    #: The `full_name` of an entry of `op_db`.
    theirs: str
    adapter: Callable

    @property
    def function(self):
        module, _, name = self.ours.rpartition(".")
        return getattr(getattr(tdsl, module) if module else tdsl, name)


TWINS = []


def twin(ours, theirs, adapter=lambda f, *args, **kwargs: f(*args, **kwargs)):
    TWINS.extend(Twin(ours, name, adapter) for name in theirs.split())


_words = str.split
_BINS = 100  # more than any sample of bincount needs
_TRANSFORMATIONS = """
    jit grad value_and_grad vjp custom_vjp stop_gradient checkpoint scan cond while_loop associative_scan
    vmap jvp jacfwd jacrev hessian call_torch
"""
#: Why the other public functions have no twin.
WITHOUT_TWIN = {
    "it takes a function, or steers one": f"{_TRANSFORMATIONS} require tree_map tree_leaves",
    "it takes a torch model": "from_torch torch_backend",
    "it describes a type": "dim dims finfo iinfo result_type can_cast isdtype",
    "op_db has no entry for it": "from_dlpack bitcast nn.grouped_mm",
}


# Elementwise

for name in _words("""
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor ceil conj copysign cos cosh erf exp expm1 floor floor_divide hypot
    isfinite isinf isnan log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
    maximum minimum nextafter positive pow real reciprocal remainder round rsqrt sigmoid sign signbit
    sin sinh sqrt square tan tanh trunc
"""):
    twin(name, name)
for pair in _words("""
    bitwise_invert:bitwise_not negative:neg multiply:mul divide:true_divide divide:div.no_rounding_mode
    equal:eq not_equal:ne less:lt less_equal:le greater:gt greater_equal:ge clip:clamp clip:clamp_min
    sign:sgn maximum:max.binary minimum:min.binary
"""):
    twin(*pair.split(":"))


def _with_alpha(f, x, y, alpha=1):
    return f(x, y if alpha == 1 else tdsl.multiply(y, alpha))


twin("add", "add", _with_alpha)
twin("subtract", "sub", _with_alpha)
twin("subtract", "rsub", lambda f, x, y, alpha=1: _with_alpha(f, y, x, alpha))
twin("floor_divide", "div.floor_rounding", lambda f, x, y, rounding_mode: f(x, y))
twin("clip", "clamp_max", lambda f, x, bound: f(x, max=bound))
twin("pow", "exp2", lambda f, x: f(2.0, x))
twin("where", "where", lambda f, x, condition, y: f(condition, x, y))
for name, dtype in {
    **{"bfloat16": "bfloat16", "half": "float16", "float": "float32", "double": "float64", "bool": "bool"},
    **{"byte": "uint8", "char": "int8", "short": "int16", "int": "int32", "long": "int64"},
}.items():
    twin("astype", name, lambda f, x, memory_format=None, dtype=dtype: f(x, dtype))


# Reductions


def _along(f):
    """torch gives a 0-d tensor an axis to work along, whose name is 0 or -1."""

    def adapter(ours, x, *args, **kwargs):
        if x.ndim:
            return f(ours, x, *args, **kwargs)
        return tdsl.tree_map(lambda y: y.reshape(()), f(ours, x[None], *args, **kwargs))

    return adapter


def _axes(dim):
    """To most of torch's reductions, no axes mean all."""
    return None if dim in ((), []) else dim


@_along
def _reduction(f, x, dim=None, keepdim=False, **options):
    return f(x, _axes(dim), keepdims=keepdim, **options)


@_along
def _spread(f, x, dim=None, unbiased=True, keepdim=False, correction=None):
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return f(x, _axes(dim), keepdims=keepdim, correction=int(unbiased) if correction is None else correction)


def _cast(x, dtype):
    return x if dtype is None else x.astype(dtype)


for name in _words("sum prod argmax argmin count_nonzero logsumexp"):
    twin(name, name, _reduction)
for name in ("all", "any"):
    twin(name, name, _along(lambda f, x, dim=None, keepdim=False: f(x, dim, keepdims=keepdim)))
for name in ("max", "min"):
    twin(name, f"a{name} {name}.reduction_no_dim", _reduction)
for name in ("std", "var"):
    twin(name, f"{name} {name}.unbiased", _spread)
twin(
    "mean", "mean", lambda f, x, *args, dtype=None, **kwargs: _reduction(f, _cast(x, dtype), *args, **kwargs)
)
for ours, theirs in (("cumsum", "cumsum"), ("cumulative_sum", "cumsum"), ("cumulative_prod", "cumprod")):
    twin(ours, theirs, _along(lambda f, x, dim, dtype=None: f(x, axis=dim, dtype=dtype)))
twin(
    "diff",
    "diff",
    lambda f, x, n=1, dim=-1, prepend=None, append=None: f(x, axis=dim, n=n, prepend=prepend, append=append),
)


@_along
def _top_k(f, x, k, dim=-1, largest=True, sorted=True):
    """The values, and what the indices pick: the order of ties is unspecified in torch."""
    values, indices = f(x if largest else -x if x.dtype.is_float else ~x, k, dim)
    return values if largest else -values if x.dtype.is_float else ~values, tdsl.take_along_axis(
        x, indices, dim
    )


def _searchsorted(f, table, values, out_int32=False, right=False, side=None, sorter=None):
    side = side or ("right" if right else "left")
    if table.ndim == 1:
        places = f(table, values, side=side, sorter=sorter)
    else:
        rows = [
            x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (table, values, sorter) if x is not None
        ]

        def step(_, row):
            return None, f(*row[:2], side=side, sorter=row[2] if row[2:] else None)

        places = tdsl.scan(step, None, rows)[1].reshape(values.shape)
    return places.astype(tdsl.int32) if out_int32 else places


twin("top_k", "topk", _top_k)
for name in ("sort", "argsort"):
    twin(
        name, name, _along(lambda f, x, dim=-1, descending=False, **_: f(x, axis=dim, descending=descending))
    )
twin("isin", "isin")
twin("median", "median", _reduction)
twin("bincount", "bincount", lambda f, x, weights=None, minlength=0: f(x, weights, length=_BINS))
twin("searchsorted", "searchsorted", _searchsorted)
twin(
    "searchsorted",
    "bucketize",
    lambda f, x, boundaries, **options: _searchsorted(f, boundaries, x, **options),
)


# Creation


def _creating(f, *args, device=None, requires_grad=False, layout=None, memory_format=None, **options):
    return f(*args, **options)


def _arange(f, start, end=None, step=1, **options):
    return _creating(f, start, end, step, **options)


def _linspace(f, start, end, steps, **options):
    return _creating(f, start, end, steps, **options)


for name in _words("empty empty_like eye full full_like ones ones_like zeros zeros_like"):
    twin(name, name, _creating)
twin("arange", "arange", _arange)
twin("linspace", "linspace linspace.tensor_overload", _linspace)
twin("asarray", "scalar_tensor", _creating)
twin("asarray", "clone", _creating)
for name in ("tril", "triu"):
    twin(name, name, lambda f, x, diagonal=0: f(x, diagonal))
twin("meshgrid", "meshgrid.variadic_tensors", lambda f, *xs, indexing="ij": f(*xs, indexing=indexing))
twin("meshgrid", "meshgrid.list_of_tensors", lambda f, xs, indexing="ij": f(*xs, indexing=indexing))


# Manipulation


def _concat(f, xs, dim=0):
    """torch passes over a tensor of the shape [0], whatever the others' rank."""
    return f([x for x in xs if x.shape != (0,)] or xs, dim if any(x.shape != (0,) for x in xs) else 0)


@_along
def _squeeze(f, x, dim=None):
    """torch keeps a named axis that is not of size 1."""
    named = range(x.ndim) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    return f(x, None if dim is None else [axis for axis in named if x.shape[axis] == 1])


def _split(f, x, sizes, dim=0):
    if isinstance(sizes, int):
        return f(x, list(range(sizes, x.shape[dim], sizes or 1)), dim)
    return f(x, [sum(sizes[:count]) for count in range(1, len(sizes))], dim)


def _pad(f, x, pad, mode="constant", value=None):
    """torch lists the last axis first, and a negative width crops."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    fill = tdsl.asarray(value or 0).astype(x.dtype) if not x.dtype.is_float else value or 0

    def cropped(y):
        return y[tuple(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(y.shape, pairs))]

    widths = [(max(a, 0), max(b, 0)) for a, b in pairs] or 0
    return (
        f(cropped(x), widths, mode) if mode == "wrap" else cropped(f(x, widths, mode, constant_values=fill))
    )


def _gather(f, x, dim, index):
    """torch's index may be smaller than the tensor along the other axes."""
    x, places = (y if y.ndim else y[None] for y in (x, index))
    if not places.size:
        return x.reshape(-1)[:0].reshape(index.shape)
    part = tuple(slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(places.shape))
    return f(x[part], places, dim).reshape(index.shape)


def _take_along_dim(f, x, indices, dim=None):
    return f(x.reshape(-1), indices.reshape(-1)) if dim is None else f(x, indices, dim)


def _expand(f, x, shape):
    return f(x, [x.shape[axis - len(shape)] if size == -1 else size for axis, size in enumerate(shape)])


twin("broadcast_arrays", "broadcast_tensors")
twin("broadcast_shapes", "broadcast_shapes")
twin("broadcast_to", "broadcast_to")
twin("broadcast_to", "expand", _expand)
twin("concat", "cat", _concat)
twin("concatenate", "cat", _concat)
twin("stack", "stack", lambda f, xs, dim=0: f(xs, dim))
twin("unstack", "unbind", lambda f, x, dim=0: f(x, dim))
twin("expand_dims", "unsqueeze")
twin("squeeze", "squeeze squeeze.multiple", _squeeze)
twin("flip", "flip", _along(lambda f, x, dims: f(x, dims)))
twin("moveaxis", "movedim")
twin("permute_dims", "permute")
twin("transpose", "permute T t")
twin("swapaxes", "transpose", _along(lambda f, x, *axes: f(x, *axes)))
twin("matrix_transpose", "mT")
twin("reshape", "reshape view", lambda f, x, *shape: f(x, shape[0] if len(shape) == 1 else shape))
twin("roll", "roll", lambda f, x, shifts, dims=None: f(x, shifts, _axes(dims)))
twin("tile", "tile repeat")
twin("repeat", "repeat_interleave", lambda f, x, repeats, dim=None, output_size=None: f(x, repeats, dim))
twin("split", "split split.list_args split_with_sizes", _split)
twin("split", "tensor_split")
twin("pad", "constant_pad_nd", lambda f, x, pad, value=0: _pad(f, x, pad, "constant", value))
for mode in ("constant", "reflect", "replicate", "replicate_negative", "circular"):
    twin("pad", f"nn.functional.pad.{mode}", _pad)
twin("take", "take")
twin("take", "index_select", _along(lambda f, x, dim, index: f(x, index.reshape(-1), dim)))
twin("take_along_axis", "take_along_dim", _take_along_dim)
twin("take_along_axis", "gather", _gather)


# Indexing


def _at(x, dim, index):
    return x.at[(*[slice(None)] * (dim % x.ndim), index)]


def _index_put(_, x, indices, values, accumulate=False):
    return x.at[tuple(indices)].add(values) if accumulate else x.at[tuple(indices)].set(values)


def _index_reduce(name, _, x, dim, index, y, kind, include_self=True):
    index = index.reshape(-1)
    if not include_self:
        limits = tdsl.finfo(x.dtype) if x.dtype.is_float else tdsl.iinfo(x.dtype)
        x = _at(x, dim, index).set({"max": limits.min, "min": limits.max, "multiply": 1}[name])
    return getattr(_at(x, dim, index), name)(y)


def _slice(_, x, dim=0, start=None, end=None, step=1):
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


twin("Tensor", "__getitem__", lambda _, x, index: x[index])
twin("Tensor", "slice", _slice)
twin("Tensor", "select", lambda _, x, dim, index: x[(*[slice(None)] * (dim % x.ndim), index)])
twin("Tensor", "index_put", _index_put)
twin("Tensor", "select_scatter", lambda _, x, y, dim, index: _at(x, dim, index).set(y))
twin("Tensor", "slice_scatter", lambda _, x, y, dim, *bounds: _at(x, dim, slice(*bounds)).set(y))
twin("Tensor", "index_copy", _along(lambda _, x, dim, index, y: _at(x, dim, index.reshape(-1)).set(y)))
twin("Tensor", "index_fill", _along(lambda _, x, dim, index, y: _at(x, dim, index.reshape(-1)).set(y)))
twin(
    "Tensor",
    "index_add",
    _along(lambda _, x, dim, index, y, alpha=1: _at(x, dim, index.reshape(-1)).add(y * alpha)),
)
for theirs, ours in {"amax": "max", "amin": "min", "prod": "multiply"}.items():
    twin("Tensor", f"index_reduce.{theirs}", _along(functools.partial(_index_reduce, ours)))
for name in _words("add sub mul mod pow and or xor matmul"):
    twin("Tensor", f"__r{name}__", lambda _, x, y, name=name: getattr(operator, f"__{name}__")(y, x))
twin("Tensor", "__rdiv__", lambda _, x, y: y / x)


# Contractions

twin("matmul", "matmul mm bmm mv dot")
twin("tensordot", "tensordot", lambda f, x, y, dims=2: f(x, y, dims))
twin("tensordot", "outer", lambda f, x, y: f(x, y, 0))
twin("vecdot", "linalg.vecdot", lambda f, x, y, dim=-1: f(x, y, axis=dim))
twin("einsum", "einsum", lambda f, xs, subscripts: f(subscripts, *xs))


# tdsl.nn

for name in _words("""
    avg_pool1d avg_pool2d avg_pool3d binary_cross_entropy_with_logits conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity cross_entropy gelu group_norm
    layer_norm leaky_relu linear max_pool1d max_pool2d max_pool3d mse_loss normalize one_hot relu
    rms_norm silu softplus adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d elu glu hardswish
    kl_div logsigmoid mish nll_loss
"""):
    twin(f"nn.{name}", f"nn.functional.{name}")
for mode in _words("nearest nearest-exact linear bilinear bicubic trilinear area"):
    twin("nn.interpolate", f"nn.functional.interpolate.{mode}")
for name in ("softmax", "log_softmax"):
    twin(f"nn.{name}", f"{name} {name}.with_dtype")


def _batch_norm(f, x, mean, variance, *args, **kwargs):
    """In training the statistics are only written to, which is not ours to do."""
    training = kwargs.get("training", args[2] if len(args) > 2 else False)
    return f(x, *((None, None) if training else (mean, variance)), *args, **kwargs)


def _embedding(f, weight, indices, sparse=False, **options):
    """The samples have the weight first. Whether its gradient is sparse does not change its values."""
    return f(indices, weight, **options)


def _sum_pool(rank):
    def adapter(f, x, kernel_size, stride=None, padding=0, ceil_mode=False, *args, **kwargs):
        """A sum, over the share of each window that the average pool of ones gives."""
        ones, average = tdsl.ones_like(x), getattr(tdsl.nn, f"avg_pool{rank}d")
        window = (kernel_size, stride, padding, ceil_mode)
        return f(x, *window) / f(ones, *window) * average(ones, *window, *args, **kwargs)

    return adapter


twin("nn.embedding", "nn.functional.embedding", _embedding)
twin("nn.batch_norm", "nn.functional.batch_norm", _batch_norm)
twin(
    "nn.dropout",
    "nn.functional.dropout",
    lambda f, *args, **kwargs: f(*args, **kwargs, key=tdsl.random.key(0)),
)
twin(
    "nn.scaled_dot_product_attention",
    "nn.functional.scaled_dot_product_attention",
    lambda f, *args, **kwargs: f(*args, **kwargs, dropout_key=tdsl.random.key(0)),
)
for rank in (1, 2, 3):
    twin(f"nn.sum_pool{rank}d", f"nn.functional.avg_pool{rank}d", _sum_pool(rank))


def truth(op, x, *args, **kwargs):
    """torch's result, in the form that the adapter gives."""
    if op.name in ("sort", "argsort"):
        options = dict(zip(("dim", "descending"), args)) | kwargs | {"stable": True}
        return torch.sort(x, **options)[op.name == "argsort"]
    if op.name == "median":  # torch's is the lower of the middle two
        x = x if x.is_floating_point() else x.float()
        lower, upper = (op(y, *args, **kwargs) for y in (x, -x))
        return (lower - upper) / 2 if torch.is_tensor(lower) else (lower.values - upper.values) / 2
    if op.name == "bincount":
        counts = op(x, *args, **kwargs | {"minlength": _BINS})
        return counts if kwargs.get("weights") is None else counts.to(kwargs["weights"].dtype)
    result = op(x, *args, **kwargs)
    if result is NotImplemented:
        raise TypeError("torch's reflected operators take no number in the first place")
    if op.name == "topk":
        dim, largest = (*args[1:], *(-1, True)[len(args) - 1 :])[:2]
        return [torch.sort(result.values, dim, descending=largest).values] * 2
    return result
