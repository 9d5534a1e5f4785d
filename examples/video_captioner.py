"""Captions videos with an LSTM that attends over the frames and keeps an external memory.

The numbers of videos, frames and words are symbolic, so one trace serves every batch.
"""

import torch

import tdsl
from tdsl import nn

B, F, T = tdsl.dims("B F T")
WORDS, FEATURES = 12, 16


def init(width=32, slots=4):
    shapes = {
        "embedding": (WORDS, width),
        "memory": (slots, width),
        "frame_key": (FEATURES, width),
        "query": (width, width),
        "score": (width,),
        "gates": (3 * width + FEATURES, 4 * width),
        "heads": (width, 3 * width),
        "output": (width, WORDS),
    }
    return {name: torch.randn(shape) / shape[0] ** 0.5 for name, shape in shapes.items()}


@tdsl.jit
def loss(params, frames: tdsl.floating[B, F, FEATURES], captions: tdsl.int64[B, T]):
    frame_keys = frames @ params["frame_key"]

    def step(carry, word):
        h, c, memory = carry
        match = tdsl.tanh(frame_keys + (h @ params["query"])[:, None])
        scores = (match * params["score"]).sum(-1).reshape(-1)
        glimpse = tdsl.einsum("bf,bfd->bd", nn.softmax(scores.reshape(B, F), -1), frames)

        key, erase, write = tdsl.split(h @ params["heads"], 3, axis=-1)
        address = nn.softmax(tdsl.einsum("bsd,bd->bs", memory, key), -1)
        recalled = tdsl.einsum("bs,bsd->bd", address, memory)
        change = tdsl.tanh(write)[:, None] - memory * tdsl.sigmoid(erase)[:, None]
        memory = memory + address[..., None] * change

        inputs = tdsl.concatenate([params["embedding"][word], glimpse, recalled, h], axis=-1)
        i, f, g, o = tdsl.split(inputs @ params["gates"], 4, axis=-1)
        c = tdsl.sigmoid(f) * c + tdsl.sigmoid(i) * tdsl.tanh(g)
        h = tdsl.sigmoid(o) * tdsl.tanh(c)
        return (h, c, memory), h

    memory = tdsl.broadcast_to(params["memory"], (B, *params["memory"].shape))
    blank = tdsl.zeros_like(memory[:, 0])
    previous = tdsl.pad(captions, ((0, 0), (1, 0)))[:, :T]
    _, states = tdsl.scan(step, (blank, blank, memory), previous.T)
    return nn.cross_entropy((states @ params["output"]).reshape(-1, WORDS), captions.T.reshape(-1))


def make_batch(size=32, frames=6, words=5):
    """A video shows one thing, in noise. Its caption counts on from that thing's word."""
    things = torch.randint(WORDS, (size, 1))
    videos = 2 * torch.eye(WORDS, FEATURES)[things] + 0.3 * torch.randn(size, frames, FEATURES)
    return videos, (things + torch.arange(words)) % WORDS


def train(steps=400):
    """Yields the loss of each step."""
    opt, params = tdsl.optim.adadelta(eps=1e-4), init()
    state = opt.init(params)

    @tdsl.jit(donate=("params", "state"))
    def step(params, state, frames: tdsl.floating[B, F, FEATURES], captions: tdsl.int64[B, T]):
        value, grads = tdsl.value_and_grad(loss)(params, frames, captions)
        return value, *opt.step(params, grads, state)

    for number in range(steps):
        value, params, state = step(params, state, *make_batch(frames=5 + number % 3, words=5 + number % 2))
        yield value.item()


if __name__ == "__main__":
    for number, value in enumerate(train()):
        if number % 40 == 0:
            print(f"step {number:3}: loss {value:.3f}")
