"""Quantised weights, unpacked as users write it. Each form works on NumPy's arrays and on tdsl's tensors."""

import numpy as np
import torch

GROUP = 32


def scaled(codes, scales, zeros=None):
    """Each group of a row has a scale, and perhaps a zero point."""
    groups = codes.reshape(codes.shape[0], scales.shape[1], -1).astype(scales.dtype)
    groups = groups if zeros is None else groups - zeros[..., None].astype(scales.dtype)
    return (groups * scales[..., None]).reshape(codes.shape[0], -1)


def halves(w):
    return [w["bytes"] & 15, w["bytes"] >> 4]


def blocks(xp, w):
    """As in GGUF: the low halves of a group's bytes come before the high ones."""
    return xp.concat([x.reshape(*w["scales"].shape, -1) for x in halves(w)], axis=-1)


def shifted(xp, words):
    return (words[..., None] >> xp.arange(0, 32, 4)) & 15


def repeated(xp, w):
    codes = xp.stack([w["bytes"] % 16, w["bytes"] // 16], axis=-1).reshape(len(w["bytes"]), -1)
    zeros, scales = (xp.repeat(w[name], GROUP, axis=1) for name in ("zeros", "scales"))
    return (codes.astype(xp.int8) - zeros.astype(xp.int8)).astype(scales.dtype) * scales


def signed(xp, w):
    both = w["bytes"].astype(xp.int8)
    return scaled(xp.stack([both << 4 >> 4, both >> 4], axis=-1), w["scales"])


FORMS = {
    "int8 by row": lambda xp, w: w["int8"].astype(w["scales"].dtype) * w["scales"][:, :1],
    "int8 by group": lambda xp, w: scaled(w["int8"], w["scales"]),
    "float8 by group": lambda xp, w: scaled(w["float8"], w["scales"]),
    "stacked": lambda xp, w: scaled(xp.stack(halves(w), axis=-1), w["scales"], w["zeros"]),
    "joined": lambda xp, w: scaled(xp.concat(halves(w), axis=-1), w["scales"], w["zeros"]),
    "blocks": lambda xp, w: scaled(blocks(xp, w), w["scales"], w["zeros"]),
    "repeated": repeated,
    "signed": signed,
    "shifted": lambda xp, w: scaled(shifted(xp, w["words"]), w["scales"], w["zeros"]),
    "listed shifts": lambda xp, w: scaled(
        w["bytes"][..., None] >> xp.asarray([0, 4], xp.uint8) & 15, w["scales"]
    ),
    "eight parts": lambda xp, w: scaled(
        xp.stack([w["words"] >> 4 * n & 15 for n in range(8)], -1), w["scales"]
    ),
    "table": lambda xp, w: scaled(w["table"][xp.stack(halves(w), axis=-1)], w["scales"]),
    "table twice": lambda xp, w: scaled(xp.stack([w["table"][x] for x in halves(w)], axis=-1), w["scales"]),
}


def weights(rows, columns, dtype=torch.float32, layers=(), seed=0):
    """What any of the forms reads, for a matrix of this shape."""
    generator = torch.Generator().manual_seed(seed)

    def whole(low, high, width, dtype):
        return torch.randint(low, high, (*layers, rows, columns // width), generator=generator).to(dtype)

    return {
        "int8": whole(-128, 128, 1, torch.int8),
        "float8": whole(-128, 128, 1, torch.float8_e4m3fn),
        "bytes": whole(0, 256, 2, torch.uint8),
        "words": whole(-(2**31), 2**31, 8, torch.int32),
        "zeros": whole(0, 16, GROUP, torch.uint8),
        "scales": (whole(32, 64, GROUP, torch.float32) / 4096).to(dtype),
        "table": torch.randn(*layers, 16, generator=generator).to(dtype),
    }


def in_numpy(form, w):
    """The matrix, in float64."""
    return FORMS[form](
        np, {name: (x.double() if x.is_floating_point() else x).numpy() for name, x in w.items()}
    )
