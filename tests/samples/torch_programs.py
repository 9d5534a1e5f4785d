"""Random torch programs through the back end and `from_torch`, against eager.

torch's samples try one operator at a time. These try what lies between operators: views, mutation, layouts,
library calls, graph breaks, what is saved for the backward, and a second call at other sizes.
"""

import argparse
import logging
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tdsl
from samples.compiled import OPTIONS, Call

# X, Y and Z are tensors, DIM is an axis, and N is 1, 2 or 3. A statement that eager refuses is drawn again.
VIEWS = """
X.transpose(DIM, DIM); X.movedim(DIM, DIM); X.mT; X[N:]; X[..., :-N]; X[:, ::N]; X[..., N::2]; X[-N]
X.select(DIM, N - 1); X.narrow(DIM, 1, N); X.unsqueeze(DIM); X.flatten(DIM); X.reshape(-1, N + 1)
X.unflatten(DIM, (2, -1)); X.expand_as(Y); X[None].expand(N, *[-1] * X.ndim); X.diagonal(N - 2, DIM, DIM)
X.unfold(DIM, 2, N); X.chunk(2, DIM)[-1]; X.unbind(DIM)[N - 1]; X.detach(); X.contiguous(); X.clone()
X.contiguous(memory_format=torch.channels_last); X[: Y.shape[0]]; X[..., Y.shape[-1] // 2 :]
"""
MOVES = """
X.flip(DIM); X.roll(N, DIM); X.repeat_interleave(N, DIM); X.tril(N - 2); F.pad(X, (N, N - 2), value=0.5)
F.pad(X, (1, N), "reflect"); torch.cat([X, Y], DIM); torch.cat([X, Y, X * 2, Y + 1, X.sin(), -Y], DIM)
torch.stack([X, Y, X + Y, X.cos(), Y * Y], DIM); torch.stack([t * n for n, t in enumerate(X.unbind(DIM))])
X.index_select(DIM, i); X[i]; X[..., i]; X[i, i.flip(0)]; X.gather(DIM, (Y > 0.1).long())
X.index_add(0, i, Y[:3]); X.scatter_add(DIM, (Y > 0.1).long(), Y); F.embedding(i, X); F.pixel_unshuffle(X, 2)
"""
ARITHMETIC = """
X + Y; X * Y; X - Y * 0.5; X / (Y * Y + 1); X.tanh(); X.relu(); F.gelu(X); F.silu(X) * Y; X.clamp(-0.7, 0.9)
torch.where(X > 0.1, Y, Z); X.masked_fill(Y < 0.1, N); torch.lerp(X, Y, 0.3); X * Y.shape[-1] ** -0.5
X + torch.arange(X.shape[-1]); torch.zeros_like(X); X.new_ones(Y.shape); F.glu(X, DIM)
"""
REDUCTIONS = """
X.sum(DIM); X.mean(DIM, True); X.sum(); X.amax(DIM, True); X.var(DIM, correction=0); X.logsumexp(DIM)
X.cumsum(DIM); X.softmax(DIM); X.log_softmax(DIM); F.layer_norm(X, X.shape[-1:])
X.max(DIM).values; X.argmax(DIM, True) * Y; X.sort(dim=DIM, stable=True).values; (X > 0.1).sum(DIM) * Y
F.group_norm(X, N); F.batch_norm(X, None, None, training=True); F.cross_entropy(X[:3], i)
F.rms_norm(X, X.shape[-1:], eps=0.1)
"""
PRODUCTS = """
X @ Y; X @ Y.mT; X.mT @ X; F.linear(X, Y, Y[:, 0]); (X @ Y.mT).softmax(-1) @ Y
(X @ Y.mT * 0.5 + Z).softmax(-1) @ Y.sin(); F.scaled_dot_product_attention(X, Y, Y.cos(), is_causal=N == 1)
F.scaled_dot_product_attention(X, Y, Y, Z); F.conv1d(X, Y[..., :2], None, N, N - 1)
F.conv2d(X, Y[..., :2, :2], Y[:, 0, 0, 0], N, N - 1); F.conv_transpose2d(X, Y[..., :2, :2], None, N)
F.conv2d(X, X[0, :, None, :2, :2], padding=1, groups=X.shape[1]); F.max_pool2d(X, 2, N, 1)
F.avg_pool2d(X, 3, N, 1, count_include_pad=False); F.adaptive_avg_pool2d(X, N)
F.interpolate(X, scale_factor=2.0, mode="bilinear")
"""
CHANGES = """
X.mul_(2); X.add_(Y); X.copy_(Y); X.relu_(); X[N - 1].zero_(); X[..., N:].sub_(1); X[:, :1].copy_(Y.mean())
X.masked_fill_(Y > 0.1, 0.5); X.index_copy_(0, i[:1], Y[:1] + 1); X.index_add_(0, i, Y[:3] * 2)
X.index_put_((i[:1],), Y.mean()); X.diagonal().add_(1); X.mT[0].mul_(3)
"""
OUTSIDE = """
torch.fft.irfft(torch.fft.rfft(X) * 2, X.shape[-1]); X + X[Y > 0.1].sum(); torch.linalg.matrix_exp(X / 9)
checkpoint(lambda t: (t * t).sin(), X, use_reentrant=False); torch._dynamo.graph_break() or X * 2
torch._dynamo.graph_break() or X.add_(Y); torch._dynamo.graph_break() or X[0].mul_(2)
without_gradient(X, Y)
"""
_KINDS = {VIEWS: 5, MOVES: 3, ARITHMETIC: 4, REDUCTIONS: 3, PRODUCTS: 3, CHANGES: 3, OUTSIDE: 2}
_KINKS = re.compile("relu|clamp|(?<!soft)max|sort")
_LARGEST = 5000


def without_gradient(x, y):
    with torch.no_grad():
        return x + y


@dataclass
class Program:
    seed: int
    #: For each argument: its axes as letters, their order in memory, whether it has gaps, and a gradient.
    layouts: list
    lines: list
    results: list

    def __str__(self):
        names = "".join(f"x{n}, " for n in range(len(self.layouts)))
        body = (*self.lines, f"return [{', '.join(self.results)}]")
        return f"def program({names}i):\n" + "".join(f"    {line}\n" for line in body)

    @property
    def function(self):
        scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "without_gradient": without_gradient}
        scope["__name__"] = __name__
        exec(str(self), scope)
        return scope["program"]

    def arguments(self, call):
        """Those of the first call or of the second, whose sizes differ."""
        lengths = dict(
            zip("abc", random.Random(f"{self.seed} {call}").choices([2, 3, 4, 4, 5, 6, 8, 9], k=3))
        )
        generator, found = torch.Generator().manual_seed(self.seed), []
        for axes, order, gaps, varies in self.layouts:
            shape = [lengths.get(axes[n], 1) for n in order]
            x = torch.randn(*shape, 1 + gaps, generator=generator, dtype=torch.float64)[..., 0]
            found.append(x.movedim([*range(len(order))], order).requires_grad_(varies))
        return *found, torch.tensor([1, 0, 1])


def _is_tame(x):
    """Small enough to be quick, and to keep a rounding's error small."""
    return 0 < x.numel() <= _LARGEST and x.ndim <= 5 and bool((x.abs() < 1e3).all())


def _statement(rng, names):
    (kind,) = rng.choices([*_KINDS], [*_KINDS.values()])
    template = rng.choice(re.split("; |\n", kind.strip()))
    while True:
        tensors = {letter: rng.choice(names[-3:] + names) for letter in "XYZ"}
        text = re.sub(r"\b[XYZ]\b", lambda found: tensors[found[0]], template)  # noqa: B023
        text = re.sub(r"\bDIM\b", lambda _: str(rng.randint(-2, 2)), text)
        yield re.sub(r"\bN\b", lambda _: str(rng.randint(1, 3)), text)


def draw(seed):
    rng, layouts = random.Random(seed), []
    rank, trains = rng.choice([2, 3, 3, 4, 4]), rng.random() < 0.6
    common = rng.choices("abc", k=rank)
    for _ in range(rng.randint(2, 3)):
        axes = [x if rng.random() < 0.85 else rng.choice("abc1") for x in common[rng.random() < 0.2 :]]
        order = rng.sample(range(len(axes)), len(axes)) if rng.random() < 0.4 else [*range(len(axes))]
        layouts.append((axes, order, rng.random() < 0.1, trains and rng.random() < 0.7))
    names, lines = [f"x{n}" for n in range(len(layouts))], []
    for _ in range(rng.randint(3, 12)):
        name = f"v{len(lines)}"
        for _, text in zip(range(8), _statement(rng, names)):
            longer = Program(seed, layouts, [*lines, f"{name} = {text}"], [name])
            try:
                accepted = all(_is_tame(*longer.function(*longer.arguments(call))) for call in (0, 1))
            except (RuntimeError, IndexError, ValueError, AssertionError, TypeError):
                continue
            if accepted:
                names, lines = [*names, name], longer.lines
                break
    uses = Counter(re.findall(r"\bv\d+", " ".join(lines)))
    unread = [name for name, count in uses.items() if count == 1]
    return Program(seed, layouts, lines, [*unread, rng.choice(names)])


@dataclass
class ProgramCall(Call):
    #: A call at other sizes, which what is compiled meets before this one.
    first: Call | None = None

    @staticmethod
    def agreeing(found, wanted, *_):
        """In float64, a dozen tame operations lose far fewer digits than this."""
        return torch.isclose(found, wanted, 1e-8, 1e-8, equal_nan=True)

    def compiled(self, backend, dynamic=False):
        function = super().compiled(backend, dynamic)

        def call(*tensors):
            if self.first:
                self.first.observe(function)
            return function(*tensors)

        return call


def through_the_back_end(program, backend):
    """The kind of outcome, and what there is to say about it."""
    function, dynamic = program.function, (False, True, None)[program.seed % 3]
    first = ProgramCall(function, program.arguments(0))
    if dynamic is False:
        return first.outcome(backend)
    first.eager  # noqa: B018
    second = ProgramCall(function, program.arguments(1), gradients=first.gradients, first=first)
    return second.outcome(backend, dynamic)


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def through_from_torch(program, backend):
    """Its results are contiguous and alias nothing, and its gradients are not torch's at a kink."""
    module, dynamic = _Module(program.function), program.seed % 2
    example = tuple(x.detach().contiguous() for x in program.arguments(0))
    shapes = [tuple([torch.export.Dim.AUTO] * x.ndim for x in example)] if dynamic else None
    try:
        exported = torch.export.export(module, tuple(map(torch.clone, example)), dynamic_shapes=shapes)
        theirs = exported.run_decompositions().module()
    except Exception:
        return "not run", "torch.export cannot take it"
    args = program.arguments(dynamic)
    if "_(" in str(program):  # whether a reshape is a view that an update reaches depends on the layout
        args = tuple(x.detach().contiguous().requires_grad_(x.requires_grad) for x in args)
    call = ProgramCall(module, args, gradients=not _KINKS.search(str(program)))
    call.gradients = any(name.startswith("gradient") for name in call.eager)  # ours would be zeros
    found = call.differences(
        lambda *args: tdsl.from_torch(module, example, dynamic_shapes=shapes, backend=backend, **OPTIONS)(
            *args
        )
    )
    wrong = {key: text for key, text in found.items() if key[1] != "strides" and key[0] != "aliasing"}
    if not wrong:
        return "agree", ""
    if dynamic and wrong.get(("the call", "error"), "").startswith("ShapeError"):
        return "not run", "it was exported for other sizes"
    if wrong.keys() <= call.differences(theirs).keys():
        return "torch's own", "the exported program differs too"
    return "FAIL", "; ".join(f"{aspect} of {name}: {text}" for (name, aspect), text in wrong.items())


WAYS = through_the_back_end, through_from_torch


def main():
    parser = argparse.ArgumentParser("samples.torch_programs", description=__doc__)
    parser.add_argument("--backend", default="cpu", choices=["numpy", "cpu", "interpret", "triton"])
    parser.add_argument("--examples", type=int, default=300, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the next count up")
    options, outcomes = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "tdsl: the pass")
    logging.disable(logging.CRITICAL)
    for seed in range(options.seed, options.seed + options.examples):
        program = draw(seed)
        for way in WAYS:
            kind, detail = way(program, options.backend)
            outcomes[f"{way.__name__}: {kind}" + f", {detail}" * (kind in ("not run", "torch's own"))] += 1
            if kind == "FAIL":
                print(
                    f"FAILS {way.__name__}, seed {seed}: {detail}\n{program.layouts}\n{program}", flush=True
                )
    print(*(f"{count:9,}  {text}" for text, count in sorted(outcomes.items())), sep="\n")
    sys.exit(any("FAIL" in text for text in outcomes))


if __name__ == "__main__":
    main()
