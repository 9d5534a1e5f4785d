"""A Llama written in tdsl, with quantised weights, that generates a whole text in one `while_loop`.

    python examples/llama.py "The best way to learn is" --tokens 40 --formats float16 int4

`--model` is a name on the Hugging Face hub, or a folder with config.json, tokenizer.json and
model.safetensors. For each format it prints a text, the perplexity and the speed. The quantised formats
compute in float16, and their weights are widened only inside the kernels that multiply by them.
"""

import argparse
import json
import math
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tdsl
from tdsl import nn

MODEL = "HuggingFaceTB/SmolLM2-135M"
FORMATS = ("float32", "float16", "int8", "int4")
GROUP = 32  # 4-bit weights that share a scale and a zero point

#: What perplexity is measured on.
TEXT = (
    "The ferry leaves the harbour at seven every morning, unless the wind is too strong. Most of its "
    "passengers work in the town on the other side of the bay, and they spend the crossing reading the news "
    "or drinking coffee. In summer there are also visitors, who stand on the upper deck and take pictures of "
    "the lighthouse. It was built more than two hundred years ago, after three ships were lost in a single "
    "winter. Nobody lives there now, because the lamp is switched on and off by a computer, but the old "
    "keeper's house has been turned into a small museum. Children can climb the stairs to the top, and on a "
    "clear day they can see the mountains in the north."
)

B, R, C = tdsl.dims("B R C")  # batch, and a matrix's rows and columns
T, N = tdsl.dim("T", min=1), tdsl.dim("N", min=1)  # given tokens, and new ones


class Config(NamedTuple):
    heads: int
    key_heads: int
    theta: int  # the base of the rotary frequencies
    end: int  # the token that ends a text


class Int8(NamedTuple):
    """A matrix with a scale for each row."""

    codes: tdsl.Tensor
    scales: tdsl.Tensor


class Int4(NamedTuple):
    """A matrix with two codes in a byte, and a scale and a zero point for each group of a row."""

    codes: tdsl.Tensor
    scales: tdsl.Tensor
    zeros: tdsl.Tensor


# The weights have no specs, so the kernels are specialised on their widths. A matrix may be quantised.
class Block(NamedTuple):
    attention_norm: tdsl.Tensor
    qkv: Any
    attention_out: Any
    mlp_norm: tdsl.Tensor
    gate_and_up: Any
    down: Any


class Params(NamedTuple):
    tokens: Any
    blocks: list[Block]
    final_norm: tdsl.Tensor


class Cache(NamedTuple):
    keys: tdsl.Tensor  # [batch, heads of keys, slots, head width]
    values: tdsl.Tensor


@tdsl.jit
def to_int8(matrix: tdsl.float32[R, C]):
    scales = (tdsl.max(abs(matrix), -1, keepdims=True) / 127).astype(tdsl.float16)
    codes = tdsl.round(matrix / tdsl.where(scales == 0, 1, scales))
    return Int8(tdsl.clip(codes, -127, 127).astype(tdsl.int8), scales)


@tdsl.jit
def to_int4(matrix: tdsl.float32[R, C]):
    groups = matrix.reshape(R, C // GROUP, GROUP)
    low = tdsl.minimum(tdsl.min(groups, -1, keepdims=True), 0)
    high = tdsl.maximum(tdsl.max(groups, -1, keepdims=True), 0)
    scales = ((high - low) / 15).astype(tdsl.float16)
    steps = tdsl.where(scales == 0, 1, scales)
    zeros = tdsl.clip(tdsl.round(-low / steps), 0, 15)
    codes = tdsl.clip(tdsl.round(groups / steps) + zeros, 0, 15).astype(tdsl.uint8)
    return Int4(codes[..., 0::2] | codes[..., 1::2] << 4, scales, zeros.astype(tdsl.uint8))


def widened(matrix):
    """It fuses into whatever reads it, so no wide copy is stored, in a loop either."""
    if isinstance(matrix, Int8):
        return matrix.codes * matrix.scales
    if not isinstance(matrix, Int4):
        return matrix
    codes = tdsl.stack([matrix.codes & 15, matrix.codes >> 4], -1).reshape(*matrix.scales.shape[:2], GROUP)
    return ((codes.astype(tdsl.float16) - matrix.zeros) * matrix.scales).reshape(codes.shape[0], -1)


def dense(matrix, x):
    return x @ widened(matrix).T


def norm(weight, x):
    return nn.rms_norm(x, x.shape[-1], weight, eps=1e-5)


def rotated(x, positions, theta):
    """Rotary embedding: each element of the first half turns with its partner in the second."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * tdsl.exp(tdsl.arange(half) * (-math.log(theta) / half))
    a, b, cos, sin = x[..., :half], x[..., half:], tdsl.cos(angles), tdsl.sin(angles)
    return tdsl.concat([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attention(block, x, config, cache, past):
    """Causal self-attention for the tokens after the first `past`, whose keys and values are in `cache`."""
    batch, count, width = x.shape
    heads = dense(block.qkv, x).reshape(batch, count, -1, width // config.heads).transpose(0, 2, 1, 3)
    q, k, v = tdsl.split(heads, [config.heads, config.heads + config.key_heads], axis=1)
    positions = past + tdsl.arange(count)
    q, k, v = rotated(q, positions, config.theta), rotated(k, positions, config.theta), v.astype(x.dtype)
    if cache is not None:
        k, v = cache = Cache(*(old.at[:, :, past : past + count].set(new) for old, new in zip(cache, (k, v))))
    visible = tdsl.arange(k.shape[2]) <= positions[:, None]
    mixed = nn.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return dense(block.attention_out, mixed.transpose(0, 2, 1, 3).reshape(batch, count, width)), cache


def mlp(block, x):
    gate, up = tdsl.split(dense(block.gate_and_up, x), 2, axis=-1)
    return dense(block.down, nn.silu(gate) * up)


def transformer(params, config, tokens, caches=None, past=0):
    """The final hidden states, and the updated caches."""
    x = nn.embedding(tokens, widened(params.tokens))
    updated = []
    for block, cache in zip(params.blocks, caches or [None] * len(params.blocks)):
        mixed, cache = attention(block, norm(block.attention_norm, x), config, cache, past)
        x = x + mixed
        x = x + mlp(block, norm(block.mlp_norm, x))
        updated.append(cache)
    return norm(params.final_norm, x), updated


def example_logits(B=1, T=128):
    params, config = load()
    return params, config, torch.randint(len(params.tokens), (B, T))


@tdsl.jit(example=example_logits)
def logits(params: Params, config: Config, tokens: tdsl.int64[B, T]):
    """For each position, the scores of the token after it."""
    return dense(params.tokens, transformer(params, config, tokens)[0])


@tdsl.jit
def perplexity(params: Params, config: Config, tokens: tdsl.int64[B, T]):
    scores = logits(params, config, tokens)[:, :-1].astype(tdsl.float32)
    return tdsl.exp(nn.cross_entropy(scores.mT, tokens[:, 1:]))


def sample(scores, key, top_p):
    """Draws from the fewest likeliest tokens that have the probability `top_p`. With 0 that is the best."""
    order = tdsl.argsort(scores, descending=True)
    scores = tdsl.take_along_axis(scores, order)
    chances = nn.softmax(scores, -1)
    kept = (tdsl.cumsum(chances, -1) - chances < top_p) | (tdsl.arange(scores.shape[-1]) == 0)
    choice = tdsl.random.categorical(key, tdsl.where(kept, scores, -tdsl.inf))
    return tdsl.take_along_axis(order, choice[:, None])


@tdsl.jit
def generate(
    params: Params,
    config: Config,
    prompt: tdsl.int64[B, T],
    count: N,
    key: tdsl.int64[2],
    top_p: float,
    temperature: float,
):
    """`count` tokens after each row of `prompt`, and how many were drawn before every row had ended."""

    def following(tokens, caches, past):
        hidden, caches = transformer(params, config, tokens, caches, past)
        scores = dense(params.tokens, hidden[:, -1]).astype(tdsl.float32) / temperature
        return sample(scores, tdsl.random.fold_in(key, past), top_p), caches

    def goes_on(state):
        _, made, last, _ = state
        return (made < count) & tdsl.any(last != config.end)

    def turn(state):
        """The caches are updated in place."""
        text, made, last, caches = state
        token, caches = following(last, caches, T + made - 1)
        token = tdsl.where(last == config.end, last, token)
        return text.at[:, made].set(token[:, 0]), made + 1, token, caches

    like = params.final_norm
    empty = tdsl.zeros((B, config.key_heads, T + count, len(like) // config.heads), like.dtype)
    first, caches = following(prompt, [Cache(empty, empty) for _ in params.blocks], 0)
    text = tdsl.pad(first, ((0, 0), (0, count - 1)), constant_values=config.end)
    return tdsl.while_loop(goes_on, turn, (text, 1, first, caches))[:2]


def complete(params, config, prompt, count, top_p=0.9, temperature=1.0, seed=0):
    """At most `count` tokens after `prompt`. A row that ends before the others repeats its end token."""
    key = tdsl.random.key(seed).to(prompt.device)
    text, made = generate(params, config, prompt, count, key, float(top_p), float(temperature))
    return text[:, : made.item()]


def find(model, name):
    """The path of one of the model's files, downloaded if `model` is not a folder."""
    if Path(model).is_dir():
        if not (Path(model) / name).is_file():
            raise FileNotFoundError(f"{model} has no {name}")
        return str(Path(model) / name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def load_config(model=MODEL):
    """The configuration, and the number of blocks."""
    config = json.loads(Path(find(model, "config.json")).read_bytes())
    config |= config.get("rope_parameters", {})
    needed = {"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    needed |= {"rope_scaling": None, "rope_type": "default", "attention_bias": False, "mlp_bias": False}
    for name, value in needed.items():
        if config.get(name, value) != value:
            raise ValueError(f"{model} has {name} = {config[name]!r}, but this model has {value!r}")
    names = ("num_attention_heads", "num_key_value_heads", "rope_theta", "eos_token_id")
    return Config(*(int(config[name]) for name in names)), config["num_hidden_layers"]


def load(model=MODEL, format="float32", device="cpu"):
    """The weights in one of the `FORMATS`, and the configuration."""
    from safetensors.torch import load_file

    (config, depth), stored = load_config(model), load_file(find(model, "model.safetensors"))
    dtype = torch.float32 if format == "float32" else torch.float16
    quantised = {"int8": to_int8, "int4": to_int4}.get(format)

    def tensor(prefix, *names):
        """Those that are applied to the same input are joined."""
        joined = torch.cat([stored[f"{prefix}.{name}.weight"] for name in names]).to(device)
        return quantised(joined.float()) if quantised and joined.ndim == 2 else joined.to(dtype)

    layers = (
        ["input_layernorm"],
        [f"self_attn.{part}_proj" for part in "qkv"],
        ["self_attn.o_proj"],
        ["post_attention_layernorm"],
        ["mlp.gate_proj", "mlp.up_proj"],
        ["mlp.down_proj"],
    )
    blocks = [Block(*(tensor(f"model.layers.{i}", *names) for names in layers)) for i in range(depth)]
    return Params(tensor("model", "embed_tokens"), blocks, tensor("model", "norm")), config


def load_tokenizer(model=MODEL):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(find(model, "tokenizer.json"))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--top-p", type=float, default=0.9, help="0 always takes the likeliest token")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if not options.prompt or options.tokens < 1 or not options.temperature > 0:
        parser.error("give a prompt, at least one token to add, and a temperature above 0")

    warnings.filterwarnings("ignore", r"\w+ has been traced")  # once for each format
    print("Compiling and tuning. The next run finds the kernels on disk.", file=sys.stderr)
    for format in options.formats:
        try:
            params, config = load(options.model, format, options.device)
            tokenizer = load_tokenizer(options.model)
        except (OSError, ValueError) as error:
            parser.error(f"cannot load {options.model}: {error}")
        prompt, text = (
            torch.tensor([tokenizer.encode(x).ids], device=options.device) for x in (options.prompt, TEXT)
        )
        settings = options.tokens, options.top_p, options.temperature, options.seed
        complete(params, config, prompt, *settings)
        start = time.perf_counter()
        (ids,) = complete(params, config, prompt, *settings).tolist()
        speed = len(ids) / (time.perf_counter() - start)
        size = sum(x.nbytes for x in tdsl.tree_leaves(params)) / 2**20
        print(tokenizer.decode(prompt[0].tolist() + ids))
        print(
            f"\n{format} on {options.device}: {size:.0f} MiB of weights, "
            f"perplexity {perplexity(params, config, text).item():.2f}, {speed:.1f} tokens per second\n"
        )


if __name__ == "__main__":
    main()
