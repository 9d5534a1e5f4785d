"""Reads a story into a growing graph, then answers a question about it.

The loop carries a padded table of nodes and their count. Each step works on `nodes[:n]`, whose size
is known only at run time and changes from step to step.
"""

import torch

import tdsl
from tdsl import nn

T, B = tdsl.dims("T B")
PEOPLE, PLACES = 4, 4
MOST_NEW, RELATIONS, EDGE_WIDTH = 2, 2, 3


def init(width=16):
    shapes = {
        "embedding": (PEOPLE + PLACES, width),
        "new_nodes": (2 * width, MOST_NEW, width),
        "new_edges": (width, RELATIONS, EDGE_WIDTH),
        "messages": (RELATIONS, EDGE_WIDTH, width),
        "answer": (width, PLACES),
    }
    return {name: torch.randn(shape) / shape[0] ** 0.5 for name, shape in shapes.items()}


@tdsl.jit
def loss(params, story: tdsl.int64[T, B, 2], added: tdsl.int64[T], who: tdsl.int64[B], where: tdsl.int64[B]):
    """`added` says how many nodes each sentence of the stories brings."""
    embedding = params["embedding"]

    def read(graph, item):
        (nodes, edges, n), (sentence, count) = graph, item
        proposals = tdsl.einsum("bs,skd->kbd", embedding[sentence].reshape(B, -1), params["new_nodes"])
        nodes, n = nodes.at[n : n + count].set(proposals[:count]), n + count
        known = nodes[:n]
        links = tdsl.einsum("ijbd,dre->ijbre", known[:, None] * known[None], params["new_edges"])
        edges = edges.at[:n, :n].add(tdsl.tanh(links))
        gates = tdsl.einsum("ijbre,red->ijbd", edges[:n, :n], params["messages"])
        nodes = nodes.at[:n].set(tdsl.tanh(known + tdsl.mean(gates * known[None], axis=1)))
        return (nodes, edges, n), None

    room = MOST_NEW * T
    nodes = tdsl.zeros((room, B, embedding.shape[1]), dtype=embedding.dtype)
    edges = tdsl.zeros((room, room, B, RELATIONS, EDGE_WIDTH), dtype=embedding.dtype)
    (nodes, _, n), _ = tdsl.scan(read, (nodes, edges, 0), (story, added))
    attention = nn.softmax(tdsl.einsum("nbd,bd->nb", nodes[:n], embedding[who]), 0)
    return nn.cross_entropy(tdsl.einsum("nb,nbd->bd", attention, nodes[:n]) @ params["answer"], where)


def make_batch(size=32, sentences=3):
    """Each sentence puts another person in some place. The question is where one of them is."""
    people = torch.rand(size, PEOPLE).argsort()[:, :sentences].T
    places = torch.randint(PLACES, (sentences, size))
    asked = torch.randint(sentences, (size,)), torch.arange(size)
    added = torch.randint(1, MOST_NEW + 1, (sentences,))
    return torch.stack([people, PEOPLE + places], dim=-1), added, people[asked], places[asked]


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
