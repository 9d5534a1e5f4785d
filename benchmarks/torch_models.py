"""Whole models from torchvision and transformers, unchanged, at real sizes and with random weights."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch


class Subject(NamedTuple):
    model: torch.nn.Module
    arguments: dict
    #: Takes what the model returns to one tensor.
    pick: Callable = lambda result: result


def vision(name, batch, side=224, seen=4, **options):
    """Its batch norms have the statistics of `seen` random images."""
    import torchvision

    model = torchvision.models.get_model(name, **options)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
        elif isinstance(module, torch.nn.Linear) and not module.weight.any():  # as ViT's head starts
            module.reset_parameters()
    with torch.no_grad():  # with the statistics that they start with, deep networks give next to nothing
        model(torch.randn(seen, 3, side, side))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.1
    name = next(iter(inspect.signature(model.forward).parameters))
    return Subject(model, {name: torch.randn(batch, 3, side, side)})


def bert(batch=4, length=128, **options):
    import transformers

    model = transformers.BertModel(transformers.BertConfig(**options))
    ids = torch.randint(model.config.vocab_size, (batch, length))
    mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    return Subject(model, {"input_ids": ids, "attention_mask": mask.long()}, lambda x: x.last_hidden_state)


def smollm2(length, **options):
    import transformers

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes | heads | options, tie_word_embeddings=True, use_cache=False)
    ids = torch.randint(config.vocab_size, (1, length))
    return Subject(transformers.LlamaForCausalLM(config), {"input_ids": ids}, lambda x: x.logits)


INFERENCE = {
    "resnet18": lambda: vision("resnet18", 4),
    "resnet50": lambda: vision("resnet50", 1),
    "mobilenet_v3_large": lambda: vision("mobilenet_v3_large", 4),
    "efficientnet_b0": lambda: vision("efficientnet_b0", 1),
    "bert_base": bert,
    "vit_b_16": lambda: vision("vit_b_16", 1),
    "smollm2": lambda: smollm2(256),
}
TRAINING = {
    "resnet18_step": lambda: vision("resnet18", 8),
    "bert_4_layers_step": lambda: bert(num_hidden_layers=4),
    "smollm2_step": lambda: smollm2(128),
}


def build(name):
    torch.manual_seed(0)
    subject = (INFERENCE | TRAINING)[name]()
    subject.model.train(name in TRAINING)
    return subject


def call(subject, function):
    """Runs `function` in place of the model, and in training the backward pass too."""
    with torch.set_grad_enabled(subject.model.training):
        result = subject.pick(function(**subject.arguments))
        if subject.model.training:
            result.square().mean().backward()
    return result.detach()
