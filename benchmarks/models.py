"""The model rows: distilgpt2's architecture with random weights, which take as long as trained ones."""

import functools
import math

import torch
import torch.nn.functional as F

import tdsl
from benchmarks.workloads import Workload, adamw, normal, torch_adamw
from examples import gpt2

WIDTH, HEADS, LAYERS, VOCABULARY, TOKENS = 768, 12, 6, 50257, 128
#: The width, layers and vocabulary of a model that suits the emulator.
TINY = 96, 1, 50


def weights(dtype, width=WIDTH, layers=LAYERS, vocabulary=VOCABULARY):
    def dense(rows, columns):
        return gpt2.Affine(
            normal(rows, columns, dtype=dtype, scale=0.02), normal(columns, dtype=dtype, scale=0.02)
        )

    def norm():
        return gpt2.Affine(torch.ones(width, dtype=dtype), torch.zeros(width, dtype=dtype))

    def block():
        attention = norm(), dense(width, 3 * width), dense(width, width)
        return gpt2.Block(*attention, norm(), dense(width, 4 * width), dense(4 * width, width))

    tables = (normal(rows, width, dtype=dtype, scale=0.02) for rows in (vocabulary, 1024))
    return gpt2.Params(*tables, [block() for _ in range(layers)], norm())


class TorchParts:
    gelu = staticmethod(functools.partial(F.gelu, approximate="tanh"))
    embed = staticmethod(F.embedding)

    def norm(self, layer, x):
        return F.layer_norm(x, x.shape[-1:], *layer)

    def dense(self, layer, x):
        return F.linear(x, layer.weight.T, layer.bias)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)

    def remember(self, cache, new):
        cache[:, :, TOKENS - 1 : TOKENS] = new
        return cache


class JaxParts:
    def __init__(self, jax):
        self.jax, self.gelu = jax, jax.nn.gelu

    def embed(self, tokens, table):
        return table[tokens]

    def norm(self, layer, x):
        return (self.jax.nn.standardize(x.astype("float32"), epsilon=1e-5) * layer[0] + layer[1]).astype(
            x.dtype
        )

    def dense(self, layer, x):
        return x @ layer.weight + layer.bias

    def attend(self, q, k, v):
        scores = (q @ k.mT).astype("float32") / math.sqrt(q.shape[-1])
        if q.shape[2] > 1:
            scores = self.jax.numpy.where(self.jax.numpy.tri(q.shape[2], dtype=bool), scores, -math.inf)
        return self.jax.nn.softmax(scores).astype(q.dtype) @ v

    def remember(self, cache, new):
        return cache.at[:, :, TOKENS - 1 : TOKENS].set(new)


def peer_model(parts, params, tokens, caches=None):
    """The scores of every next token; with caches, of the one after the last slot's, and the caches."""
    past, updated = TOKENS - 1 if caches else 0, []
    x = parts.embed(tokens, params.tokens) + params.positions[past : past + tokens.shape[1]]
    for number, block in enumerate(params.blocks):
        qkv = parts.dense(block.qkv, parts.norm(block.attention_norm, x)).reshape(*tokens.shape, 3, HEADS, -1)
        q, k, v = (qkv[:, :, n].swapaxes(1, 2) for n in range(3))
        if caches:
            k, v = map(parts.remember, caches[number], (k, v))
            updated.append(gpt2.Cache(k, v))
        x = x + parts.dense(block.attention_out, parts.attend(q, k, v).swapaxes(1, 2).reshape(x.shape))
        x = x + parts.dense(block.down, parts.gelu(parts.dense(block.up, parts.norm(block.mlp_norm, x))))
    scores = parts.norm(params.final_norm, x) @ params.tokens.T
    return (scores[:, -1], updated) if caches else scores


def prompt_arguments(dtype, times=1):
    return [weights(dtype), torch.randint(VOCABULARY, (times, TOKENS))]


def decoding_arguments(dtype, times=1):
    shape = (1, HEADS, TOKENS, WIDTH // HEADS)
    caches = [gpt2.Cache(normal(*shape, dtype=dtype), normal(*shape, dtype=dtype)) for _ in range(LAYERS)]
    return [weights(dtype), torch.randint(VOCABULARY, (1, 1)), caches]


def training_arguments(dtype, times=1):
    params = tdsl.tree_leaves(weights(dtype))
    moments = [torch.zeros_like(p) for p in params], [torch.full_like(p, 1e-3) for p in params]
    return [params, *moments, torch.randint(VOCABULARY, (times, TOKENS + 1))]


def structured(flat):
    layers = [gpt2.Affine(*flat[n : n + 2]) for n in range(2, len(flat), 2)]
    return gpt2.Params(
        *flat[:2], [gpt2.Block(*layers[n : n + 6]) for n in range(0, 6 * LAYERS, 6)], layers[-1]
    )


def tdsl_training(params, means, squares, tokens):
    def loss(params):
        scores = gpt2.logits(structured(params), tokens[:, :-1], HEADS)
        return tdsl.nn.cross_entropy(scores.reshape(-1, VOCABULARY), tokens[:, 1:].reshape(-1))

    value, grads = tdsl.value_and_grad(loss)(params)
    return *adamw(tdsl.sqrt, params, means, squares, grads), value


def torch_training(params, means, squares, tokens):
    def loss(params):
        scores = peer_model(TorchParts(), structured(params), tokens[:, :-1])
        return F.cross_entropy(scores.reshape(-1, VOCABULARY), tokens[:, 1:].reshape(-1))

    if torch.compiler.is_compiling():
        grads, value = torch.func.grad_and_value(loss)(params)
    else:
        leaves = [p.detach().requires_grad_() for p in params]
        value = loss(leaves)
        grads = [g.contiguous() for g in torch.autograd.grad(value, leaves)]
    return *torch_adamw(params, means, squares, grads), value.detach()


def jax_training(jax, params, means, squares, tokens):
    def loss(params):
        scores = peer_model(JaxParts(jax), structured(params), tokens[:, :-1]).astype("float32")
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(scores), tokens[:, 1:, None], -1).mean()

    value, grads = jax.value_and_grad(loss)(params)
    return *adamw(jax.numpy.sqrt, params, means, squares, grads), value


def model_flops(passes):
    return lambda *args: passes * 2 * (12 * LAYERS * WIDTH + VOCABULARY) * WIDTH * len(args[-1]) * TOKENS


# fmt: off
MODELS = [
    Workload(
        "distilgpt2, 128-token prompt", "model", None, 1.2, prompt_arguments,
        lambda params, tokens: gpt2.logits(params, tokens, HEADS),
        lambda *args: peer_model(TorchParts(), *args),
        lambda jax, *args: peer_model(JaxParts(jax), *args),
        model_flops(1),
    ),
    Workload(
        "distilgpt2, decoding step", "model", None, 1.2, decoding_arguments,
        lambda params, tokens, caches: gpt2.step(params, tokens, HEADS, caches, TOKENS - 1),
        lambda *args: peer_model(TorchParts(), *args),
        lambda jax, *args: peer_model(JaxParts(jax), *args),
        donate=(2,),
    ),
    Workload(
        "distilgpt2, training step", "model", None, 1.2, training_arguments,
        tdsl_training, torch_training, jax_training, model_flops(3), donate=(0, 1, 2),
    ),
]
# fmt: on
