"""GPT-2 written in tdsl, generating text with a KV cache.

    python examples/gpt2.py "The meaning of life is" --tokens 40 --dtype float16

`--model` is a name on the Hugging Face hub, or a folder with config.json, tokenizer.json and
model.safetensors. One trace serves the prompt and every token after it.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import tdsl
from tdsl import nn

MODEL = "distilbert/distilgpt2"

B, H, S, K, P = tdsl.dims("B H S K P")  # batch, heads, cache slots, head width, tokens already cached
T = tdsl.dim("T", min=1)  # new tokens


# The weights have no specs, so the kernels are specialised on their widths.
class Affine(NamedTuple):
    weight: tdsl.Tensor
    bias: tdsl.Tensor


class Block(NamedTuple):
    attention_norm: Affine
    qkv: Affine
    attention_out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


class Params(NamedTuple):
    tokens: tdsl.Tensor
    positions: tdsl.Tensor
    blocks: list[Block]
    final_norm: Affine


class Cache(NamedTuple):
    keys: tdsl.floating[B, H, S, K]
    values: tdsl.floating[B, H, S, K]


def dense(layer, x):
    return x @ layer.weight + layer.bias


def norm(layer, x):
    return nn.layer_norm(x, x.shape[-1], layer.weight, layer.bias)


def attention(block, x, heads, cache, past):
    """Causal self-attention for the tokens after the first `past`, whose keys and values are in `cache`."""
    batch, count, width = x.shape
    q, k, v = dense(block.qkv, x).reshape(batch, count, 3, heads, width // heads).transpose(2, 0, 3, 1, 4)
    if cache is not None:
        end = past + count
        cache = Cache(cache.keys.at[:, :, past:end].set(k), cache.values.at[:, :, past:end].set(v))
        k, v = cache.keys[:, :, :end], cache.values[:, :, :end]
    scores = q @ k.mT * (width // heads) ** -0.5
    visible = tdsl.arange(past + count) <= past + tdsl.arange(count)[:, None]
    mixed = nn.softmax(tdsl.where(visible, scores, -tdsl.inf), axis=-1) @ v
    return dense(block.attention_out, mixed.transpose(0, 2, 1, 3).reshape(batch, count, width)), cache


def mlp(block, x):
    return dense(block.down, nn.gelu(dense(block.up, x), approximate="tanh"))


def transformer(params, tokens, heads, caches=None, past=0):
    """The final hidden states, and the updated caches."""
    x = nn.embedding(tokens, params.tokens) + params.positions[past : past + tokens.shape[1]]
    updated = []
    for block, cache in zip(params.blocks, caches or [None] * len(params.blocks)):
        mixed, cache = attention(block, norm(block.attention_norm, x), heads, cache, past)
        x = x + mixed
        x = x + mlp(block, norm(block.mlp_norm, x))
        updated.append(cache)
    return norm(params.final_norm, x), updated


def example_logits(B=1, T=128):
    params, heads = load()
    return params, torch.randint(len(params.tokens), (B, T)), heads


@tdsl.jit(example=example_logits)
def logits(params: Params, tokens: tdsl.int64[B, T], heads: int):
    """For each position, the scores of the token after it."""
    hidden, _ = transformer(params, tokens, heads)
    return hidden @ params.tokens.T


def example_step(B=1, T=1, P=127, S=256):
    params, tokens, heads = example_logits(B, T)
    return params, tokens, heads, empty_caches(params, heads, B, max(S, P + T)), P


@tdsl.jit(donate="caches", example=example_step)
def step(params: Params, tokens: tdsl.int64[B, T], heads: int, caches: list[Cache], past: P):
    """The scores of the next token, and the caches, updated in place."""
    hidden, caches = transformer(params, tokens, heads, caches, past)
    return hidden[:, -1] @ params.tokens.T, caches


def empty_caches(params, heads, batch, slots):
    shape = (batch, heads, slots, params.tokens.shape[1] // heads)
    return [Cache(params.tokens.new_zeros(shape), params.tokens.new_zeros(shape)) for _ in params.blocks]


def generate(params, heads, prompt, count):
    """Yields the `count` likeliest tokens after `prompt`, each as a [batch, 1] tensor."""
    caches = empty_caches(params, heads, len(prompt), prompt.shape[1] + count)
    tokens, past = prompt, 0
    for _ in range(count):
        scores, caches = step(params, tokens, heads, caches, past)
        past += tokens.shape[1]
        tokens = tdsl.argmax(scores, axis=-1, keepdims=True)
        yield tokens


def find(model, name):
    """The path of one of the model's files, downloaded if `model` is not a folder."""
    if Path(model).is_dir():
        if not (Path(model) / name).is_file():
            raise FileNotFoundError(f"{model} has no {name}")
        return str(Path(model) / name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def load(model=MODEL, dtype=torch.float32, device="cpu"):
    """The weights, and the number of heads."""
    from safetensors.torch import load_file

    config = json.loads(Path(find(model, "config.json")).read_bytes())
    needed = {"model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
    for name, value in needed.items():
        if config.get(name, value) != value:
            raise ValueError(f"{model} has {name} = {config[name]!r}, but this model has {value!r}")
    stored = load_file(find(model, "model.safetensors"))
    stored = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}

    def tensor(name):
        return stored[name].to(device, dtype, copy=True)

    def affine(name):
        return Affine(tensor(f"{name}.weight"), tensor(f"{name}.bias"))

    layers = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    blocks = [Block(*(affine(f"h.{i}.{name}") for name in layers)) for i in range(config["n_layer"])]
    return Params(tensor("wte.weight"), tensor("wpe.weight"), blocks, affine("ln_f")), config["n_head"]


def load_tokenizer(model=MODEL):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(find(model, "tokenizer.json"))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    try:
        params, heads = load(options.model, getattr(torch, options.dtype), options.device)
        tokenizer = load_tokenizer(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    ids = tokenizer.encode(options.prompt).ids
    if not ids or not 1 <= options.tokens <= len(params.positions) - len(ids):
        parser.error(f"give a prompt and at least one token to add, {len(params.positions)} tokens in all")
    prompt = torch.tensor([ids], device=options.device)

    print("Compiling and tuning. The next run finds the kernels on disk.", file=sys.stderr)
    list(generate(params, heads, prompt, options.tokens))
    start = time.perf_counter()
    ids += [token.item() for token in generate(params, heads, prompt, options.tokens)]
    seconds = time.perf_counter() - start
    print(tokenizer.decode(ids))
    print(f"\n{options.tokens / seconds:.1f} tokens per second ({options.dtype}, {options.device})")
    print(step.cache_info())


if __name__ == "__main__":
    main()
