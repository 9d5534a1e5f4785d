"""Fine-tunes GPT-2 on a text file, with the whole step in one jitted function.

    python examples/finetune_gpt2.py my_text.txt --steps 100 --save tuned

The weights stay in float32 and the arithmetic's operands are float16, with loss scaling, gradient
clipping and AdamW. `--save` writes a folder that `gpt2.py --model` loads.
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path

import torch
from rich.progress import Progress, TextColumn

import tdsl
from tdsl import nn

if __package__:
    from . import gpt2
else:
    import gpt2

B, T = tdsl.dims("B T")

DEFAULT_TEXT = """\
A compiler for tensor programs reads a function once, and remembers what it would compute. It then \
looks for values that need never be stored, and joins the operations around them into kernels. Each \
kernel can be cut into tiles in many ways, so the compiler tries several and keeps the fastest. \
A gradient is only another program, and goes through the same stages. Sixteen bits are enough to \
store a number, but not to add up a million of them, so sums are kept in thirty-two. When a \
gradient overflows, the step is skipped and the loss is scaled down. When a shape is wrong, the \
message names the line that made it, and says what to change.
"""


def make_step(opt, heads, dtype, max_norm=1.0):
    """One step: (params, state, scale, tokens) -> (loss, params, state, scale)."""

    @tdsl.jit(donate=("params", "state"))
    def step(params, state, scale, tokens: tdsl.int64[B, T + 1]):
        def scaled_loss(params):
            scores = gpt2.logits(tdsl.tree_map(lambda p: p.astype(dtype), params), tokens[:, :T], heads)
            return scale.scale(nn.cross_entropy(scores.reshape(B * T, -1), tokens[:, 1:].reshape(-1)))

        value, grads = tdsl.value_and_grad(scaled_loss)(params)
        grads, finite = scale.unscale(grads)
        norm = tdsl.sqrt(sum(tdsl.sum(g * g) for g in tdsl.tree_leaves(grads)))
        shrink = tdsl.minimum(max_norm / (norm + 1e-6), 1)
        grads = tdsl.tree_map(lambda g: g * shrink, grads)
        params, state = tdsl.cond(finite, lambda: opt.step(params, grads, state), lambda: (params, state))
        return value / scale.factor, params, state, scale.update(finite)

    return step


def make_optimiser(params, lr):
    """AdamW that decays matrices, and neither biases nor norms."""
    return tdsl.optim.adamw(lr, weight_decay=tdsl.tree_map(lambda p: 0.01 * (p.ndim > 1), params))


def draw_batch(ids, batch, length):
    """Random windows of the text, each with the token after it."""
    starts = torch.randint(len(ids) - length, (batch, 1), device=ids.device)
    return ids[starts + torch.arange(length + 1, device=ids.device)]


def save(params, model, folder):
    from safetensors.torch import save_file

    layers = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    named = {f"h.{i}.{name}": x for i, block in enumerate(params.blocks) for name, x in zip(layers, block)}
    tensors = {"wte.weight": params.tokens, "wpe.weight": params.positions}
    for name, layer in {**named, "ln_f": params.final_norm}.items():
        tensors |= {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(gpt2.find(model, name), folder / name)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file; by default a built-in paragraph")
    parser.add_argument("--model", default=gpt2.MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in each row of a batch")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="a new folder for the tuned model")
    options = parser.parse_args(argv)
    if min(options.steps, options.batch, options.length) < 1 or not options.lr > 0:
        parser.error("--steps, --batch, --length and --lr must be positive")
    try:
        text = DEFAULT_TEXT if options.text is None else options.text.read_text(encoding="utf-8")
        params, heads = gpt2.load(options.model, device=options.device)
        ids = torch.tensor(gpt2.load_tokenizer(options.model).encode(text).ids, device=options.device)
        if options.length > (most := min(len(ids) - 1, len(params.positions))):
            parser.error(f"the text has {len(ids)} tokens, and --length can be at most {max(most, 0)}")
        if options.save:
            options.save.mkdir(parents=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    opt, scale = make_optimiser(params, options.lr), tdsl.fp16.LossScale(1024.0)
    state, step = opt.init(params), make_step(opt, heads, options.dtype)
    losses, seconds = [], []
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[loss]}")) as progress:
        task = progress.add_task("Compiling", total=options.steps, loss="")
        for _ in range(options.steps):
            start = time.perf_counter()
            loss, params, state, scale = step(
                params, state, scale, draw_batch(ids, options.batch, options.length)
            )
            losses.append(loss.item())
            seconds.append(time.perf_counter() - start)
            progress.update(task, advance=1, description="Training", loss=f"loss {losses[-1]:.3f}")
    print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}; {statistics.median(seconds):.2f} s a step.")
    print(f"{options.steps - state.steps.item()} steps overflowed and were skipped.")
    if options.save:
        save(params, options.model, options.save)


if __name__ == "__main__":
    main()
