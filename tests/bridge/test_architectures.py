"""Architectures from torchvision and transformers, small and with random weights, forward and backward."""

import pytest
import torch
import transformers
from bridge.compiling import compiled
from torch.utils._pytree import tree_leaves

from benchmarks.torch_models import vision

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::UserWarning:(torch|transformers)")]

VISION = {
    "alexnet": {},
    "vgg11_bn": {},
    "squeezenet1_1": {},
    "densenet121": {},
    "googlenet": {"aux_logits": False, "init_weights": True},
    "inception_v3": {"aux_logits": False, "init_weights": True, "side": 96},
    "shufflenet_v2_x0_5": {},
    "mobilenet_v2": {},
    "mnasnet0_5": {},
    "regnet_y_400mf": {},
    "resnext50_32x4d": {},
    "efficientnet_v2_s": {},
    "convnext_tiny": {},
    "swin_t": {},
    "lraspp_mobilenet_v3_large": {"weights_backbone": None},
}

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SMALL, "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
IMAGE = {**SMALL, "image_size": 32, "patch_size": 8}
SEQ2SEQ = {"d_model": 32, "vocab_size": 99, "pad_token_id": 0, "use_cache": False} | {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}


def text():
    mask = torch.arange(12) < torch.tensor([[12], [9]])
    return {"input_ids": torch.randint(3, 99, (2, 12)), "attention_mask": mask.long()}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def answer():
    return {"decoder_input_ids": torch.randint(3, 99, (2, 7))}


TRANSFORMERS = {
    "roberta": (TEXT, text),
    "distilbert": ({**TEXT, "hidden_dim": 64}, text),
    "albert": (TEXT, text),
    "electra": (TEXT, text),
    "deberta-v2": ({**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, text),
    "modernbert": ({**TEXT, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}, text),
    "gpt2": ({**TEXT, "use_cache": False}, text),
    "gpt_neox": ({**TEXT, "use_cache": False}, text),
    "opt": ({**TEXT, "ffn_dim": 64, "word_embed_proj_dim": 32, "use_cache": False}, text),
    "bloom": ({**TEXT, "use_cache": False}, text),
    "falcon": ({**TEXT, "use_cache": False}, text),
    "phi": (DECODER, text),
    "mistral": ({**DECODER, "sliding_window": 5}, text),
    "qwen3": (DECODER, text),
    "gemma2": ({**DECODER, "sliding_window": 5, "attn_implementation": "eager"}, text),
    "mixtral": ({**DECODER, "num_local_experts": 4}, text),
    "mamba": ({**TEXT, "state_size": 4, "use_cache": False}, text),
    "t5": (
        {**TEXT, "d_ff": 64, "d_kv": 8, "num_decoder_layers": 1, "use_cache": False},
        lambda: text() | answer(),
    ),
    "bart": (SEQ2SEQ, lambda: text() | answer()),
    "whisper": (
        {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 10},
        lambda: {"input_features": torch.randn(2, 8, 20)} | answer(),
    ),
    "wav2vec2": (
        {
            **SMALL,
            "conv_dim": (8, 8),
            "conv_stride": (5, 2),
            "conv_kernel": (10, 3),
            "num_conv_pos_embeddings": 16,
        },
        lambda: {"input_values": torch.randn(2, 400)},
    ),
    "clip": ({"text_config": TEXT, "vision_config": IMAGE}, lambda: text() | image()),
    "dinov2": ({**IMAGE, "image_size": 48}, image),
    "beit": ({**IMAGE, "use_relative_position_bias": True}, image),
    "segformer": ({"depths": [1] * 4, "hidden_sizes": [8, 16, 40, 64]}, image),
}


def build(name):
    if name in VISION:
        subject = vision(name, 2, **{"side": 64, "seen": 32, "num_classes": 10} | VISION[name])
        return subject.model.eval(), subject.arguments
    options, make = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **options)
    return transformers.AutoModel.from_config(config).eval(), make()


def run(model, function, arguments):
    """The results, and the gradients as one vector."""
    results = [x for x in tree_leaves(function(**arguments)) if torch.is_tensor(x) and x.is_floating_point()]
    loss = sum((y * torch.arange(y.numel()).reshape(y.shape).cos()).sum() for y in results)
    gradients = torch.autograd.grad(
        loss, [x for x in model.parameters() if x.requires_grad], materialize_grads=True
    )
    return [*results, torch.cat([x.flatten() for x in gradients])]


@pytest.mark.parametrize("name", [*VISION, *TRANSFORMERS])
def test_it_agrees_with_eager(name):
    """A deep vision model can magnify float32's roundings, and one ReLU that tips the other way changes its
    gradient by percents. So float64 is the judge there, in which eager's hardsigmoid has a float32 sixth."""
    model, arguments = build(name)
    ours = compiled(model, "cpu")
    if name in VISION:
        with torch.no_grad():
            found, eager = (tree_leaves(function(**arguments)) for function in (ours, model))
        model, arguments = model.double(), {key: x.double() for key, x in arguments.items()}
    wanted = run(model, model, arguments)
    for got, want in zip(run(model, ours, arguments), wanted, strict=True):
        assert distance(got, want) <= (1e-7 if name in VISION else 1e-4)
    for got, theirs, want in zip(found, eager, wanted) if name in VISION else ():
        assert distance(got, want) <= max(1e-4, 2 * distance(theirs, want))


def distance(got, want):
    return (got - want).abs().max() / want.abs().max()
