"""The GPT-2 example against transformers, on the published distilgpt2 weights."""

import json
import shutil

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import tdsl
from examples import gpt2

NEW_TOKENS = 8


@pytest.fixture(scope="module")
def truth():
    """A prompt, transformers' logits for it, and its greedy continuation."""
    prompt = torch.tensor([gpt2.load_tokenizer().encode("The capital of France is a city that").ids])
    model = GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval()
    tokens = prompt
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
        return prompt, model(prompt).logits, tokens[0, -NEW_TOKENS:].tolist()


@pytest.fixture
def step(monkeypatch):
    """The example's step with counts of its own."""
    monkeypatch.setattr(gpt2, "step", gpt2.step.with_options())
    return gpt2.step


def test_float32_gives_transformers_logits_and_tokens_from_one_trace(truth, step, device):
    prompt, logits, continuation = truth
    params, heads = gpt2.load(device=device)
    assert (gpt2.logits(params, prompt.to(device), heads).cpu() - logits).abs().max() < 1e-3
    assert [t.item() for t in gpt2.generate(params, heads, prompt.to(device), NEW_TOKENS)] == continuation
    assert step.cache_info().traces == 1


def test_float16_picks_the_same_tokens_and_updates_its_cache_in_place(truth, step, device):
    prompt, _, continuation = truth
    params, heads = gpt2.load(dtype=torch.float16, device=device)
    assert [t.item() for t in gpt2.generate(params, heads, prompt.to(device), NEW_TOKENS)] == continuation
    caches = gpt2.empty_caches(params, heads, 1, 16)
    _, updated = step(params, prompt.to(device), heads, caches, 0)
    assert [x.data_ptr() for x in tdsl.tree_leaves(updated)] == [
        x.data_ptr() for x in tdsl.tree_leaves(caches)
    ]
    with pytest.raises(tdsl.ShapeError, match="does not fit"):
        step(params, prompt.to(device), heads, updated, 15)


@pytest.mark.long
def test_tuned_kernels_give_transformers_scores(truth, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path))  # other tests must not find these results
    prompt, logits, _ = truth
    params, heads = gpt2.load(device=device)
    tuned = gpt2.step.with_options(tune="quick")
    scores, _ = tuned(params, prompt.to(device), heads, gpt2.empty_caches(params, heads, 1, 16), 0)
    assert (scores.cpu() - logits[:, -1]).abs().max() < 1e-3
    assert tuned.cache_info().tunings > 0


def test_every_kernel_of_a_step_compiles_for_an_h100():
    params, heads = gpt2.load(dtype=torch.float16, device="meta")
    caches = gpt2.empty_caches(params, heads, 1, 64)
    plan = gpt2.step.lower(params, tdsl.int64[1, 1], heads, caches, 16, target="cuda:90")
    compiled = plan.compile()
    assert len(compiled) == len(plan.kernels) > 0
    assert all(".target sm_90" in kernel.asm for kernel in compiled)


def test_the_command_runs_a_model_from_a_folder_and_reports_its_speed(tmp_path, capsys, step):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(n_layer=1, n_embd=24, n_head=3, n_positions=8, initializer_range=1.0)
    ).eval()
    model.save_pretrained(tmp_path)
    shutil.copy(gpt2.find(gpt2.MODEL, "tokenizer.json"), tmp_path)
    tokenizer = gpt2.load_tokenizer(tmp_path)
    ids = tokenizer.encode("Hello there").ids
    for _ in range(3):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())

    gpt2.main(["Hello there", f"--model={tmp_path}", "--tokens=3"])
    printed = capsys.readouterr().out
    assert printed.startswith(tokenizer.decode(ids) + "\n")
    assert "tokens per second" in printed

    with pytest.raises(SystemExit):
        gpt2.main(["Hello there", f"--model={tmp_path}", "--tokens=7"])
    assert "8 tokens in all" in capsys.readouterr().err
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(SystemExit):
        gpt2.main([f"--model={tmp_path}"])
    assert "model_type = 'bert'" in capsys.readouterr().err
