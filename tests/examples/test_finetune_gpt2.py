"""Fine-tuning distilgpt2, against the same training in PyTorch."""

import json

import pytest
import torch
import transformers

import tdsl
from examples import finetune_gpt2, gpt2


@pytest.mark.long
def test_the_first_five_float32_losses_are_pytorchs():
    ids = torch.tensor(gpt2.load_tokenizer().encode(finetune_gpt2.DEFAULT_TEXT).ids)
    torch.manual_seed(0)
    batches = [finetune_gpt2.draw_batch(ids[:30], 2, 16) for _ in range(5)]

    model, expected = transformers.GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval(), []
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in model.parameters()]
    theirs = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    for tokens in batches:
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        theirs.step()
        expected.append(loss.item())
    del model, groups, theirs, loss

    params, heads = gpt2.load()
    opt, scale, found = finetune_gpt2.make_optimiser(params, 1e-4), tdsl.fp16.LossScale(), []
    state, step = opt.init(params), finetune_gpt2.make_step(opt, heads, "float32")
    for tokens in batches:
        loss, params, state, scale = step(params, state, scale, tokens)
        found.append(loss.item())
    assert found == pytest.approx(expected, abs=1e-3)
    assert found[-1] < found[0] - 1 and step.cache_info().traces == 1


@pytest.fixture
def tiny_model(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "tiny" / "tokenizer.json").write_text(gpt2.load_tokenizer().to_str(), encoding="utf-8")
    (tmp_path / "text.txt").write_text("one two three four " * 8, encoding="utf-8")
    return [str(tmp_path / "text.txt"), "--model", str(tmp_path / "tiny"), "--device", "cpu", "--length", "4"]


@pytest.mark.long
def test_float16_training_on_a_file_lowers_the_loss_and_saves_a_model(tiny_model, tmp_path, capsys):
    finetune_gpt2.main([*tiny_model, "--steps", "20", "--lr", "0.05", "--save", str(tmp_path / "tuned")])
    first, _, last = capsys.readouterr().out.split("Loss ")[1].split(";")[0].split()
    assert float(last) < float(first) / 2
    assert json.loads((tmp_path / "tuned" / "config.json").read_text())["n_layer"] == 1
    before, after = (gpt2.load(tmp_path / name)[0] for name in ("tiny", "tuned"))
    for old, new in zip(tdsl.tree_leaves(before), tdsl.tree_leaves(after), strict=True):
        assert old.shape == new.shape and not torch.equal(old, new)


@pytest.mark.parametrize("extra", [["--length", "9"], ["--steps", "0"], ["--save", "."]])
def test_bad_options_stop_before_training(tiny_model, extra):
    with pytest.raises(SystemExit, match="2"):
        finetune_gpt2.main([*tiny_model, *extra])
