"""The five training examples, against the same models written in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from differences import on

import tdsl
from examples import entity_linker, graph_memory, image_generator, video_captioner, volume_classifier
from tdsl.passes import pipeline


def linker(p, mentions, candidates, answers):
    def encode(words):
        features = F.conv2d(p["embedding"][words][:, None], p["filters"], p["bias"]).relu()
        return F.avg_pool2d(features, (5, 1), divisor_override=1).mean((2, 3))

    entities = torch.stack([encode(texts) for texts in candidates])
    return F.cross_entropy(10 * F.cosine_similarity(encode(mentions)[:, None], entities, dim=-1), answers)


def captioner(p, frames, captions):
    memory = p["memory"].expand(len(frames), -1, -1)
    h = c = torch.zeros_like(memory[:, 0])
    word, total = torch.zeros_like(captions[:, 0]), 0
    for target in captions.T:
        scores = torch.tanh(frames @ p["frame_key"] + (h @ p["query"])[:, None]) @ p["score"]
        glimpse = (scores.softmax(-1)[..., None] * frames).sum(1)
        key, erase, write = (h @ p["heads"])[:, None].chunk(3, -1)
        address = (memory * key).sum(-1, keepdim=True).softmax(1)
        inputs = torch.cat([p["embedding"][word], glimpse, (address * memory).sum(1), h], -1)
        memory = memory * (1 - address * erase.sigmoid()) + address * write.tanh()
        i, f, g, o = (inputs @ p["gates"]).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        word, total = target, total + F.cross_entropy(h @ p["output"], target)
    return total / captions.shape[1]


def adversaries(params, noise, real):
    g, d = params
    features = ((noise @ g["first"]).relu() @ g["second"]).relu().view(-1, 10, 13, 13)
    fake = F.conv_transpose2d(features, g["up"], stride=2, output_padding=1).tanh()
    on_fake, on_real = (
        F.leaky_relu(F.conv2d(x, d["down"], stride=4), 0.2).flatten(1) @ d["verdict"] for x in (fake, real)
    )
    fooling = -F.logsigmoid(on_fake).mean() + 20 * F.mse_loss(fake.mean(0), real.mean(0))
    return fooling - 0.5 * (F.logsigmoid(-on_fake) + F.logsigmoid(on_real)).mean()


def both_losses(params, noise, real):
    generator, discriminator = image_generator.losses(*params, noise, real)
    return generator + 0.5 * discriminator


def classifier(p, volumes, labels, key):
    x = F.max_pool3d(F.conv3d(volumes, p["first"], p["bias"], padding=1).relu(), 2)
    x = F.max_pool3d(F.conv3d(x, p["second"], padding=1).relu(), 2)
    dropped = torch.tensor(tdsl.jit(tdsl.random.bernoulli).reference(key, 0.25, tuple(x.shape)))
    return F.cross_entropy(F.linear((x * ~dropped / 0.75).mean((2, 3, 4)), p["output"]), labels)


def graph_reader(p, story, added, who, where):
    """With tensors that really grow."""
    nodes = p["embedding"].new_zeros(0, len(who), p["embedding"].shape[1])
    edges = nodes.new_zeros(0, 0, len(who), *p["messages"].shape[:2])
    for sentence, count in zip(story, added.tolist()):
        proposals = torch.tensordot(p["embedding"][sentence].flatten(1), p["new_nodes"], 1).transpose(0, 1)
        nodes = torch.cat([nodes, proposals[:count]])
        links = torch.tensordot(nodes[:, None] * nodes, p["new_edges"], 1).tanh()
        edges = F.pad(edges, [0] * 6 + [0, count] * 2) + links
        nodes = torch.tanh(nodes + (torch.tensordot(edges, p["messages"], 2) * nodes).mean(1))
    attention = (nodes * p["embedding"][who]).sum(-1, keepdim=True).softmax(0)
    return F.cross_entropy((attention * nodes).sum(0) @ p["answer"], where)


PROGRAMS = {
    "entity linker": (
        entity_linker.loss,
        linker,
        lambda: (entity_linker.init(4, 3), *entity_linker.make_batch(2, 3, 15)),
    ),
    "video captioner": (
        video_captioner.loss,
        captioner,
        lambda: (video_captioner.init(4, 3), *video_captioner.make_batch(2, 3, 3)),
    ),
    "image generator": (
        both_losses,
        adversaries,
        lambda: (image_generator.init(6), torch.randn(2, 10), image_generator.make_batch(2)),
    ),
    "volume classifier": (
        volume_classifier.loss,
        classifier,
        lambda: (volume_classifier.init(2), *volume_classifier.make_batch(3, 5), tdsl.random.key(1)),
    ),
    "graph memory": (
        graph_memory.loss,
        graph_reader,
        lambda: (graph_memory.init(4), *graph_memory.make_batch(2, 3)),
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2)], ids=["32", "16"]
)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.long
def test_loss_and_gradients_are_pytorchs(name, dtype, tolerance, backend, device):
    ours, theirs, make = PROGRAMS[name]
    args = on(device, make(), dtype)
    found = tdsl.jit(tdsl.value_and_grad(ours), backend=backend)(*args)

    args = on("cpu", args, torch.float64)
    params = [p.requires_grad_() for p in tdsl.tree_leaves(args[0])]
    loss = theirs(*args)
    for value, expected in zip(
        tdsl.tree_leaves(found), [loss, *torch.autograd.grad(loss, params)], strict=True
    ):
        assert (value.cpu() - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.long
@pytest.mark.parametrize(
    "example", [entity_linker, video_captioner, image_generator, volume_classifier, graph_memory]
)
def test_the_loss_falls(example):
    losses = list(example.train(steps=80))
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:3])


def test_one_trace_of_the_captioners_gradient_serves_every_size():
    function, params = tdsl.jit(tdsl.grad(video_captioner.loss)), video_captioner.init(4, 3)
    for sizes in [(1, 1, 1), (2, 5, 3), (3, 2, 4)]:
        grads = function.reference(params, *video_captioner.make_batch(*sizes))
        assert all(grads[name].shape == p.shape for name, p in params.items())
    assert function.cache_info().traces == 1


def test_an_impossible_size_in_a_step_is_reported_at_its_line():
    B, T = tdsl.dims("B T")

    def loss(xs: tdsl.float32[T, B, 3]):
        return tdsl.scan(lambda total, x: (total + x.reshape(-1).reshape(-1, 2).sum(), None), 0.0, xs)[0]

    gradient = tdsl.jit(tdsl.grad(loss))
    assert (gradient.reference(torch.ones(4, 2, 3)) == 1).all()
    with pytest.raises(tdsl.ShapeError, match=r"reshape\(-1, 2\)(.|\n)*B = 5"):
        gradient(torch.ones(4, 5, 3))


def test_the_generators_mistake_is_reported_when_traced_with_both_shapes():
    args = *image_generator.init(6), tdsl.float32[100, 10], tdsl.float32[100, 1, 28, 28]
    with pytest.raises(tdsl.ShapeError, match=r"\[100, 1, 27, 27\](.|\n)*\[100, 1, 28, 28\]") as caught:
        image_generator.losses.trace(*args, output_padding=0)
    assert "concatenate([fake, real])" in caught.value.location.text
    assert "float32[100, 1, 28, 28]" in str(image_generator.losses.trace(*args))


def test_a_fused_check_keeps_its_line():
    params, mentions, *rest = PROGRAMS["entity linker"][2]()
    with pytest.raises(tdsl.CheckError, match=r"nn\.embedding\(words"):
        tdsl.jit(tdsl.value_and_grad(entity_linker.loss))(params, mentions + 1000, *rest)


def test_a_loop_rewrite_that_fails_costs_a_warning_and_can_be_disabled(monkeypatch):
    def broken(graph):
        raise AssertionError("size >= 0")

    passes = [
        pipeline.Pass(step.name, broken) if step.name == "hoist_loops" else step for step in pipeline.PASSES
    ]
    monkeypatch.setattr(pipeline, "PASSES", passes)
    args = PROGRAMS["graph memory"][2]()
    expected = pytest.approx(graph_reader(*args).item(), rel=1e-5)
    with pytest.warns(UserWarning, match="hoist_loops"):
        assert tdsl.jit(graph_memory.loss)(*args).item() == expected
    assert tdsl.jit(graph_memory.loss, disable=["hoist_loops"])(*args).item() == expected
