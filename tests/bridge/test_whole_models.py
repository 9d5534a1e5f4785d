"""The benchmark's models at their real sizes, training runs, and generation."""

import copy

import pytest
import torch
import transformers
from bridge.compiling import agrees, compiled, plan_of
from torch.nn import functional as F

import tdsl
from benchmarks import torch_models
from tdsl.bridge.segment import Segment

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|transformers)")
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def converted(subject, dtype):
    arguments = {k: x.to(dtype) if x.is_floating_point() else x for k, x in subject.arguments.items()}
    return subject._replace(model=copy.deepcopy(subject.model).to(dtype), arguments=arguments)


@pytest.mark.models
@pytest.mark.parametrize("name", torch_models.INFERENCE)
def test_float32_matches_eager_and_the_plans_compile_for_gpus(name, segments):
    subject = torch_models.build(name)
    want = torch_models.call(subject, subject.model)
    got = torch_models.call(subject, compiled(subject.model, "cpu"))
    assert (got - want).abs().max() <= 1e-4 * want.abs().max()
    (segment,) = segments
    for target in ("cuda:80", "cuda:90"):
        assert plan_of(segment, target).compile()


@pytest.mark.models
@pytest.mark.parametrize("name", torch_models.INFERENCE)
def test_bfloat16_is_as_close_to_float64_as_eager(name):
    subject = converted(torch_models.build(name), torch.bfloat16)
    wide = converted(subject, torch.float64)
    exact, eager = (torch_models.call(one, one.model) for one in (wide, subject))
    ours = torch_models.call(subject, compiled(subject.model, "cpu"))
    print(f"{name}: {(ours - exact).norm() / (eager - exact).norm():.2f} of eager's distance")
    assert ours.dtype is torch.bfloat16 and (ours - exact).norm() <= (eager - exact).norm()


@pytest.mark.models
@pytest.mark.parametrize("name", torch_models.TRAINING)
def test_a_training_step_compiles_for_gpus(name, segments):
    subject = torch_models.build(name)
    torch_models.call(subject, compiled(subject.model, "cpu"))
    assert len(segments) == 2 and all(
        x.grad.isfinite().all() for x in subject.model.parameters() if x.grad is not None
    )
    for segment in segments:
        for target in ("cuda:80", "cuda:90"):
            assert plan_of(segment, target).compile()


def _train(subject, function, batches):
    optimiser, losses = torch.optim.SGD(subject.model.parameters(), 0.003, momentum=0.9), []
    dtype = next(subject.model.parameters()).dtype
    for arguments, labels in batches:
        optimiser.zero_grad()
        logits = subject.pick(
            function(**{k: x.to(dtype) if x.is_floating_point() else x for k, x in arguments.items()})
        )
        (loss := F.cross_entropy(logits.flatten(0, -2), labels.flatten())).backward()
        optimiser.step()
        losses.append(loss.detach().double())
    running = [x.double() for name, x in subject.model.named_buffers() if "running" in name]
    return torch.stack(losses), torch.cat([torch.zeros(1), *running])


@pytest.mark.models
@pytest.mark.parametrize("name", ["resnet18", "bert"])
def test_twenty_steps_follow_float64_as_eager_does(name):
    """A ReLU that tips the other way parts two runs for good, so one run's distance is a matter of luck. We
    compare medians, over several runs."""
    ratios = []
    for seed in range(5):
        torch.manual_seed(seed)
        if name == "bert":
            sizes = {
                "hidden_size": 128,
                "intermediate_size": 256,
                "num_attention_heads": 4,
                "num_hidden_layers": 2,
            }
            subject = torch_models.bert(4, 32, vocab_size=500, **sizes, **NO_DROPOUT)
            batches = [
                (subject.arguments | {"input_ids": x}, x % 128) for x in torch.randint(500, (20, 4, 32))
            ]
        else:
            subject = torch_models.vision(name, 8, 64, num_classes=10)
            batches = [({"x": x}, torch.randint(10, (8,))) for x in torch.randn(20, 8, 3, 64, 64)]
        wide, twin = converted(subject, torch.float64), converted(subject, torch.float32)
        exact, eager = (_train(one, one.model, batches) for one in (wide, twin))
        ours = _train(subject, compiled(subject.model, "cpu"), batches)
        ratios.append([[(a - b).norm() for a, b in zip(run, exact)] for run in (ours, eager)])
    ours, eager = torch.tensor(ratios).median(0).values
    print(f"{name}: losses and statistics are {ours.tolist()} from float64, and eager's {eager.tolist()}")
    assert (ours <= 2 * eager).all()


def _generates_its_own_tokens(model, ids, count, backend, segments, monkeypatch):
    options = {
        "max_new_tokens": count,
        "min_new_tokens": count,
        "do_sample": False,
        "cache_implementation": "static",
    }
    want = model.generate(ids, **options, disable_compile=True)
    model.forward, steps = compiled(model.forward, backend), []
    bind = Segment._bind

    def counting(segment, key):
        run = bind(segment, key)
        segment._bound[key] = lambda *inputs: steps.append(segment.how.counts.compiles) or run(*inputs)
        return segment._bound[key]

    monkeypatch.setattr(Segment, "_bind", counting)
    assert torch.equal(model.generate(ids, **options), want)
    assert len(steps) == count and len(segments) == 2  # the prompt, and one token
    assert len(set(steps[1:])) == 1


@pytest.mark.models
def test_smollm2_generates_its_own_tokens(segments, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "A compiler is a program that", return_tensors="pt"
    )
    _generates_its_own_tokens(model, ids.input_ids, 32, "cpu", segments, monkeypatch)


def small_llama(length=9):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    return torch_models.smollm2(length, **sizes, num_attention_heads=2, num_key_value_heads=1)


@pytest.mark.long
def test_a_small_model_generates_its_own_tokens(segments, monkeypatch):
    model, arguments, _ = small_llama()
    model.generation_config.use_cache = True
    _generates_its_own_tokens(model.eval(), arguments["input_ids"], 6, "cpu", segments, monkeypatch)


def test_equal_layers_compile_once(segments):
    def distinct(layers):
        torch.compiler.reset()
        model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(16, 2, 32) for _ in range(layers)))
        compiled(model.requires_grad_(False))(torch.randn(5, 2, 16))
        plan = plan_of(segments[-1])
        return len(segments[-1].program().spaces({}, plan.backend.target)), len(plan.steps)

    (few, launched), (same, more) = distinct(3), distinct(5)
    assert few == same and more > launched


@pytest.mark.long
@pytest.mark.parametrize("kind", ["transformer", "convolutional"])
def test_a_small_model_trains_on_the_gpu(kind, gpu, full_precision):
    if kind == "transformer":
        model, arguments, _ = small_llama()
    else:
        from torchvision.models.resnet import BasicBlock

        nn = torch.nn
        stem = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        model = nn.Sequential(*stem, BasicBlock(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
        arguments = {"x": torch.randn(2, 3, 16, 16)}
    (x,) = arguments.values()
    agrees(model.to(gpu.device), x.to(gpu.device), backend="triton", tolerance=2e-4, tf32=False)
    assert gpu.emulator is None or gpu.emulator.launched


@pytest.mark.long
def test_from_torch_takes_a_transformers_model():
    model, arguments, _ = small_llama()
    ids, shapes = arguments["input_ids"], {"input_ids": {1: torch.export.Dim("T", max=512)}}
    fn = tdsl.from_torch(model.eval(), (), arguments, dynamic_shapes=shapes)
    for length in (9, 1, 4):
        got, want = fn(input_ids=ids[:, :length]), model(ids[:, :length])
        assert type(got) is type(want) and [*got] == ["logits"]
        torch.testing.assert_close(got.logits, want[0])
    assert tdsl.testing.verify(fn, ids).unchecked == 0
    assert "(model.layers.1.mlp.up_proj)" in str(fn.lower(ids))
