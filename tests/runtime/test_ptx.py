"""Faults of ptxas, which no emulator of PTX can show, are looked for in the machine code."""

import re
import subprocess

import pytest
import torch
from comparing import sample

import tdsl
from tdsl.runtime import ptx, triton

nvidia = pytest.importorskip("triton").knobs.nvidia


def attention(q, k, v):
    return tdsl.nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def with_gradient(q, k, v):
    return tdsl.grad(lambda given: tdsl.sum(attention(*given) ** 2))((q, k, v))


def operands(keys, values, device="cpu"):
    """With two widths, one place in shared memory holds tiles of two layouts in turn."""
    return [sample(2, 2, 64, n, seed=seed).half().to(device) for seed, n in enumerate((keys, keys, values))]


def unset_registers(machine_code):
    """The uniform registers that uniform additions read before any instruction has written them."""
    written, unset = set(), set()
    for opcode, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\S*) ([^;]*);", machine_code):
        if numbers := [int(n) for n in re.findall(r"UR(\d+)", operands)]:
            unset |= set(numbers[1:]) - written if opcode.startswith("UIADD3") else set()
            if re.match(r"(P\w+, )?UR", operands):
                written |= {numbers[0], numbers[0] + (".64" in opcode or "WIDE" in opcode)}
    return unset


@pytest.mark.parametrize("function", [attention, with_gradient])
def test_no_descriptor_comes_from_a_register_that_was_never_set(function, tmp_path, monkeypatch):
    listings, load = [], triton.TritonBackend.load

    def listing(backend, variant, files):
        (path := tmp_path / f"{len(listings)}-{id(files)}.cubin").write_bytes(files["kernel.bin"])
        listings.append(subprocess.check_output([nvidia.nvdisasm.path, "-c", path], text=True))
        return load(backend, variant, files)

    monkeypatch.setenv("TDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.TritonBackend, "load", listing)
    tdsl.jit(function).lower(*operands(64, 32), target="cuda:90").compile()
    assert any("HGMMA" in text for text in listings)
    assert not any(map(unset_registers, listings))


@pytest.mark.parametrize("widths", [(64, 32), (32, 64)])
def test_split_descriptors_name_the_same_tiles(gpu, widths):
    given = operands(*widths, gpu.device)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in given), is_causal=True)
    torch.testing.assert_close(tdsl.jit(attention)(*given), expected.half(), atol=2e-3, rtol=2e-3)


def test_only_an_address_with_two_layouts_is_split():
    def text(constant):
        return f"""
            cvt.u64.u32 %rd1, %r1; or.b64 %rd2, %rd1, {1 << 62}; add.s64 %rd3, %rd1, {constant};
            wgmma.mma_async {{%r2}}, %rd2, %rd3, 0;"""

    assert ptx.with_split_descriptors(text((1 << 62) + 2)) == text((1 << 62) + 2)
    split = ptx.with_split_descriptors(text(-(1 << 63) + 2))
    assert f"or.b32 low, low, 0; mov.b64 %rd2, {{low, {1 << 30}}};" in split
    assert f"add.s32 low, low, 2; mov.b64 %rd3, {{low, {1 << 31}}};" in split
