"""Links a mention to the candidate entity whose description is most like it.

Both are encoded by word embeddings, a convolution over five words, ReLU and sum pooling.
"""

import torch

import tdsl
from tdsl import nn

B, C, L = tdsl.dims("B C L")
TOPICS, WORDS_PER_TOPIC = 16, 12


def init(width=16, filters=24):
    return {
        "embedding": torch.randn(TOPICS * WORDS_PER_TOPIC, width),
        "filters": torch.randn(filters, 1, 5, width) / (5 * width) ** 0.5,
        "bias": torch.zeros(filters),
    }


def encode(params, words):
    page = nn.embedding(words, params["embedding"])[:, None]
    features = nn.relu(nn.conv2d(page, params["filters"], params["bias"]))
    return nn.sum_pool2d(features, (5, 1)).mean(axis=(2, 3))


@tdsl.jit
def loss(params, mentions: tdsl.int64[B, L], candidates: tdsl.int64[B, C, L], answers: tdsl.int64[B]):
    mention = encode(params, mentions)
    entities = encode(params, candidates.reshape(B * C, L)).reshape(B, C, -1)
    return nn.cross_entropy(10 * nn.cosine_similarity(mention[:, None], entities, dim=-1), answers)


def make_batch(size=32, candidates=4, length=14):
    """Each text draws its words from one topic. A mention shares that of its entity."""
    topics = torch.rand(size, TOPICS).argsort()[:, :candidates]
    answers = torch.randint(candidates, (size,))

    def texts(topics):
        return topics[..., None] * WORDS_PER_TOPIC + torch.randint(WORDS_PER_TOPIC, (*topics.shape, length))

    return texts(topics[torch.arange(size), answers]), texts(topics), answers


def train(steps=200):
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
    for number, value in enumerate(train()):
        if number % 20 == 0:
            print(f"step {number:3}: loss {value:.3f}")
