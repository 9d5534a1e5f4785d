"""Times unchanged torch models through tdsl, beside eager, torch.compile and ONNX Runtime.

    python -m benchmarks.whole_models --only resnet --json figures.json

Results, and in training the gradients, are checked against eager's before anything is timed.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import re
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import tdsl
from benchmarks import torch_models
from benchmarks.run import TOLERANCE, machine, race, worst_error

#: For each comparison: its rows, our contender, the peers, and the geometric mean to reach.
COMPARISONS = {
    "Inference, with constant": (
        torch_models.INFERENCE,
        "tdsl, constant",
        ("eager", "compile", "compile, freezing", "onnxruntime"),
        1.05,
    ),
    "Inference, with no options": (torch_models.INFERENCE, "tdsl", ("compile",), 1.2),
    "Training steps": (torch_models.TRAINING, "tdsl", ("eager", "compile"), 1.2),
}
#: As a share of their norm. Rounding tips some ReLUs, which moves Inductor's for ResNet-18 by 1%.
GRADIENT_TOLERANCE = 2e-2


class _Picked(torch.nn.Module):
    """The subject as ONNX wants it: tensors in order, and one result."""

    def __init__(self, subject):
        super().__init__()
        self.model, self.subject = subject.model, subject

    def forward(self, *tensors):
        return self.subject.pick(self.model(**dict(zip(self.subject.arguments, tensors))))


def in_onnxruntime(subject):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
    tensors = tuple(subject.arguments.values())
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(_Picked(subject).eval(), tensors, f"{folder}/model.onnx")
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", settings)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), tensors)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def contenders(subject, tune):
    """Each one's name, with a function that makes its call."""

    def through(function):
        def call():
            if subject.model.training:
                subject.model.zero_grad()
            return torch_models.call(subject, function)

        return call

    def compiled(**how):
        return through(torch.compile(subject.model, dynamic=False, **how))

    def frozen():
        with torch._inductor.config.patch(freezing=True):
            (call := compiled(options={"freezing": True}))()
        return call

    makers = {
        "tdsl": lambda: compiled(backend=tdsl.torch_backend, options={"tune": tune}),
        "eager": lambda: through(subject.model),
        "compile": compiled,
    }
    if not subject.model.training:
        options = {"tune": tune, "constant": True}
        makers["tdsl, constant"] = lambda: compiled(backend=tdsl.torch_backend, options=options)
        makers["compile, freezing"] = frozen
        if importlib.util.find_spec("onnxruntime"):
            makers["onnxruntime"] = lambda: in_onnxruntime(subject)
    return makers


def _outcome(subject, call):
    result = call()
    if not subject.model.training:
        return result, torch.ones(1)
    gradients = (x.detach() * 0 if x.grad is None else x.grad for x in subject.model.parameters())
    return result, torch.cat([x.flatten() for x in gradients])


def _fault(found, truth):
    error, turn = worst_error(found[0], truth[:1]), float((found[1] - truth[1]).norm() / truth[1].norm())
    if not error <= TOLERANCE["float32"]:
        return f"wrong by {error:.2g}"
    return None if turn <= GRADIENT_TOLERANCE else f"gradients wrong by {turn:.2g}"


def check(name, makers_of):
    """The calls, and how any differ from eager's. Dropout is off, since each would draw other masks."""
    subject = torch_models.build(name)
    for module in subject.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    calls = {who: make() for who, make in makers_of(subject).items()}
    truth = _outcome(subject, calls["eager"])
    faults = {who: _fault(_outcome(subject, call), truth) for who, call in calls.items()}
    return calls, {who: fault for who, fault in faults.items() if fault}


def measure(name, options):
    def makers_of(subject):
        found = contenders(subject, options.tune)
        return {who: make for who, make in found.items() if not re.search(options.without, who)}

    torch.compiler.reset()
    calls, wrong = check(name, makers_of)
    if any(who.startswith("tdsl") for who in wrong):
        raise AssertionError(f"{name} is wrong: {wrong}")
    whole = torch_models.build(name)
    if whole.model.training and any(isinstance(x, torch.nn.Dropout) and x.p for x in whole.model.modules()):
        calls = {who: make() for who, make in makers_of(whole).items()}
        for call in calls.values():
            call()
    calls = {who: call for who, call in calls.items() if who not in wrong}
    return {"name": name, "seconds": race(calls, torch.device("cpu"), options.seconds), "left_out": wrong}


def tables(rows):
    for title, (names, ours, peers, target) in COMPARISONS.items():
        timed = [row for row in rows if row["name"] in names and ours in row["seconds"]]
        peers = [peer for peer in peers if any(peer in row["seconds"] for row in timed)]
        if not peers:
            continue
        yield from (f"\n{title}, in ms\n", f"| Model | tdsl | {' | '.join(peers)} | Speed-up |")
        yield "|---|" + "--:|" * (len(peers) + 2)
        ratios = []
        for row in timed:
            seconds = row["seconds"]
            ratios.append(min(seconds[peer] for peer in peers if peer in seconds) / seconds[ours])
            cells = (f"{seconds[who] * 1e3:.1f}" if who in seconds else "" for who in (ours, *peers))
            yield f"| {row['name']} | {' | '.join(cells)} | **{ratios[-1]:.2f}** |"
        mean = statistics.geometric_mean(ratios)
        yield f"\nGeometric mean {mean:.2f}, for a target of {target}; least {min(ratios):.2f}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression that the rows' names must contain")
    parser.add_argument("--without", default="^$", help="one for the contenders to leave out")
    parser.add_argument("--tune", default="quick", choices=["off", "quick", "full"])
    parser.add_argument("--seconds", type=float, default=8.0, help="the timing that each row gets")
    parser.add_argument("--json", type=Path, help="where to save the figures, after each row")
    options = parser.parse_args(argv)
    names = [name for name in torch_models.INFERENCE | torch_models.TRAINING if re.search(options.only, name)]
    if not names:
        parser.error(f"no row's name contains {options.only!r}")
    rows = []
    for name in names:
        rows.append(measure(name, options))
        print(rows[-1], file=sys.stderr, flush=True)
        if options.json:
            figures = {"machine": machine(torch.device("cpu")), "tune": options.tune, "rows": rows}
            options.json.write_text(json.dumps(figures, indent=1) + "\n")
    print(*tables(rows), machine(torch.device("cpu")), sep="\n")


if __name__ == "__main__":
    main()
