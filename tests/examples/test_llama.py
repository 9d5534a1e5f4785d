"""The Llama example against transformers: a tiny random model, and the published SmolLM2-135M."""

import copy
import json
import math
import re
import shutil

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tdsl
from examples import llama
from tdsl.ir.kernel import Repeat

PROMPT = torch.tensor([[5, 9, 2], [7, 7, 30]])


def random_model(folder, vocabulary):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = {"rms_norm_eps": 1e-5, "tie_word_embeddings": True, "initializer_range": 0.3, "eos_token_id": 0}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes, **options)
    ).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, random_model(folder, 40)


def greedy(model, tokens, count):
    with torch.no_grad():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[:, -count:].tolist()


def rounded(model, format):
    """The model with the values that its weights have in that format, worked out in torch."""
    model = copy.deepcopy(model)
    for w in model.parameters():
        if format == "int8" and w.ndim == 2:
            step = (w.abs().amax(-1, keepdim=True) / 127).half().float()
            w.copy_((w / step).round().clamp(-127, 127) * step)
        elif format == "int4" and w.ndim == 2:
            groups = w.view(len(w), -1, llama.GROUP)
            low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
            step = ((high - low) / 15).half().float()
            zero = (-low / step).round()
            groups.copy_((((groups / step).round() + zero).clamp(0, 15) - zero) * step)
        w.copy_(w.half())
    return model


def assert_generates_as_transformers(tiny, format, device, count):
    folder, model = tiny
    model = model if format == "float32" else rounded(model, format)
    params, config = llama.load(folder, format, device)
    scores, wanted = llama.logits(params, config, PROMPT.to(device)).cpu(), model(PROMPT).logits
    assert (scores - wanted).abs().max() < (1e-5 if format == "float32" else 1e-2) * wanted.abs().max()
    made = llama.complete(params, config._replace(end=-1), PROMPT.to(device), count, top_p=0)
    assert made.tolist() == greedy(model, PROMPT, count)


@pytest.mark.parametrize(
    "format", ["float32", "int4", *(pytest.param(x, marks=pytest.mark.long) for x in ("float16", "int8"))]
)
def test_each_format_gives_transformers_logits_and_tokens(tiny, format, device):
    assert_generates_as_transformers(tiny, format, device, 6)


@pytest.mark.long
@pytest.mark.parametrize("format", llama.FORMATS)
def test_so_it_does_on_a_gpu(tiny, format, gpu):
    assert_generates_as_transformers(tiny, format, gpu.device, 3)


def test_it_stops_when_every_row_has_ended(tiny):
    (params, config), wanted = llama.load(tiny[0]), greedy(tiny[1], PROMPT, 6)
    count = next(n for n in range(2, 7) if wanted[0][n - 1] not in [*wanted[0][: n - 1], *wanted[1]])
    config = config._replace(end=wanted[0][count - 1])
    assert llama.complete(params, config, PROMPT[:1], 6, top_p=0).tolist() == [wanted[0][:count]]
    both = llama.complete(params, config, PROMPT, 6, top_p=0)
    assert both.tolist() == [wanted[0][:count] + [config.end] * (6 - count), wanted[1]]


@pytest.mark.parametrize("target", ["cpu", "cuda:90"])
def test_a_turn_of_the_loop_copies_no_cache_and_widens_no_weight(tiny, target):
    params, config = llama.load(tiny[0], "int4")
    plan = llama.generate.lower(params, config, PROMPT[:1], 4096, tdsl.random.key(0), 0.9, 1.0, target=target)
    (loop,) = (step for step in plan.storage.flow.steps if isinstance(step, Repeat))
    stored = [x for step in loop.body.steps for x in step.outputs if x.dtype.is_float]
    assert [(x.op, x.dtype) for x in stored if x.ndim == 4 and not isinstance(x.shape[2], int)] == [
        ("scatter", tdsl.float16)
    ] * 4
    assert all(x.ndim < 4 for x in loop.body.copied)
    assert not [
        x for x in (*plan.storage.intermediates, *stored) if isinstance(x.size, int) and x.size >= 40 * 64
    ]


def test_top_p_draws_from_the_nucleus_in_proportion():
    chances = torch.tensor([0.05, 0.5, 0.1, 0.2, 0.15])
    drawn = tdsl.jit(llama.sample)(chances.log().expand(8000, 5), tdsl.random.key(1), 0.8)
    shares = torch.bincount(drawn[:, 0], minlength=5) / 8000
    assert shares[[0, 2]].tolist() == [0, 0]
    assert torch.allclose(shares[[1, 3, 4]], chances[[1, 3, 4]] / 0.85, atol=0.02)


@pytest.mark.long
def test_the_command_reports_each_format(tmp_path, capsys):
    from examples import gpt2

    model = random_model(tmp_path, 50257)
    shutil.copy(gpt2.find(gpt2.MODEL, "tokenizer.json"), tmp_path)
    llama.main(["Hello there", f"--model={tmp_path}", "--tokens=3", "--formats", "float32", "int8"])
    rows = re.findall(r"(\w+) on .* perplexity ([\d.]+), [\d.]+ tokens per second", capsys.readouterr().out)
    text = torch.tensor([llama.load_tokenizer(tmp_path).encode(llama.TEXT).ids])
    assert [name for name, _ in rows] == ["float32", "int8"]
    assert float(rows[0][1]) == pytest.approx(math.exp(model(text, labels=text).loss), rel=1e-3)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(SystemExit):
        llama.main([f"--model={tmp_path}"])
    assert "model_type = 'bert'" in capsys.readouterr().err


@pytest.mark.models
def test_smollm2_gives_transformers_tokens_and_keeps_its_perplexity_in_fewer_bits(device):
    model = LlamaForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float32).eval().requires_grad_(False)
    prompt, text = (
        torch.tensor([llama.load_tokenizer().encode(x).ids]) for x in ("The capital of France is", llama.TEXT)
    )
    wanted = math.exp(model(text, labels=text).loss)
    made = llama.complete(*llama.load(device=device), prompt.to(device), 32, top_p=0)
    assert made.tolist() == greedy(model, prompt, 32)
    for format, change in {"float32": 1e-4, "float16": 0.005, "int8": 0.05, "int4": 0.6}.items():
        found = llama.perplexity(*llama.load(format=format, device=device), text.to(device)).item()
        assert found == pytest.approx(wanted, rel=change), format
