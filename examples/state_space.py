"""A selective state-space layer, as in Mamba, which learns to recall the last marked token of a sequence.

Its state follows `h = decay * h + drive`. Two such steps make one step of the same form, so
`associative_scan` can run the recurrence in parallel along the sequence. `sequential` does it by `scan`.
"""

import torch

import tdsl
from tdsl import nn

B, T = tdsl.dims("B T")
TAPS, SYMBOLS = 4, 8


def init(width=16, state=4):
    inner = 2 * width
    shapes = {
        "embedding": (2 * SYMBOLS, width),
        "input": (2 * inner, width),
        "filters": (inner, 1, TAPS),
        "pace": (inner, inner),
        "selection": (2 * state, inner),
        "output": (width, inner),
        "answer": (SYMBOLS, width),
    }
    params = {name: torch.randn(shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    rates = torch.arange(1.0, state + 1).repeat(inner, 1)
    return params | {"log_rates": rates.log(), "skip": torch.ones(inner)}


def discretised(x, pace, writes, rates):
    """The decay and the drive of each channel's state: `[..., channel, state]`."""
    return tdsl.exp(-pace[..., None] * rates), (pace * x)[..., None] * writes[..., None, :]


def parallel(x, pace, writes, reads, rates):
    """`x` and `pace` are `[B, T, channel]`, `writes` and `reads` are `[B, T, state]`."""

    def compose(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    _, states = tdsl.associative_scan(compose, discretised(x, pace, writes, rates), axis=1)
    return tdsl.sum(states * reads[..., None, :], -1)


def sequential(x, pace, writes, reads, rates):
    def step(state, now):
        decay, drive = discretised(*now[:3], rates)
        state = decay * state + drive
        return state, tdsl.sum(state * now[3][..., None, :], -1)

    start = tdsl.zeros((x.shape[0], *rates.shape), x.dtype)
    _, ys = tdsl.scan(step, start, [tdsl.swapaxes(y, 0, 1) for y in (x, pace, writes, reads)])
    return tdsl.swapaxes(ys, 0, 1)


def layer(params, u, recurrence=parallel):
    """From `[B, T, width]` to the same."""
    x, gate = tdsl.split(nn.linear(u, params["input"]), 2, axis=-1)
    history = tdsl.pad(x.mT, ((0, 0), (0, 0), (TAPS - 1, 0)))
    x = nn.silu(nn.conv1d(history, params["filters"], groups=x.shape[-1]).mT)
    pace = nn.softplus(nn.linear(x, params["pace"]) - 2)
    writes, reads = tdsl.split(nn.linear(x, params["selection"]), 2, axis=-1)
    y = recurrence(x, pace, writes, reads, tdsl.exp(params["log_rates"])) + params["skip"] * x
    return nn.linear(y * nn.silu(gate), params["output"])


@tdsl.jit
def loss(params, tokens: tdsl.int64[B, T], answers: tdsl.int64[B, T], recurrence=parallel):
    u = nn.embedding(tokens, params["embedding"])
    features = nn.rms_norm(u + layer(params, u, recurrence), u.shape[-1:])
    return nn.cross_entropy(nn.linear(features, params["answer"]).mT, answers)


def make_batch(size=16, length=100):
    """A token from `SYMBOLS` up is marked. The answer at each place is the last marked symbol."""
    symbols, marked = torch.randint(SYMBOLS, (size, length)), torch.rand(size, length) < 0.1
    marked[:, 0] = True
    last = (torch.arange(length) * marked).cummax(1).values
    return symbols + SYMBOLS * marked, symbols.gather(1, last)


def train(steps=300):
    """Yields the loss of each step."""
    opt, params = tdsl.optim.adam(lr=0.02), init()
    state = opt.init(params)

    @tdsl.jit(donate=("params", "state"))
    def step(params, state, batch):
        value, grads = tdsl.value_and_grad(loss)(params, *batch)
        return value, *opt.step(params, grads, state)

    for _ in range(steps):
        value, params, state = step(params, state, make_batch())
        yield value.item()


if __name__ == "__main__":
    arguments = init(), *make_batch()
    print(f"by associative_scan: {loss(*arguments):.6f}, by scan: {loss(*arguments, sequential):.6f}")
    for number, value in enumerate(train()):
        if number % 20 == 0:
            print(f"step {number:3}: loss {value:.3f}")
