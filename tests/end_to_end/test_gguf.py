"""The block formats and the file reader, against the gguf package."""

import os
import struct
import sys
import warnings

import gguf
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import brotensor_torch as bt
from brotensor_torch._gguf.reader import open_gguf
from brotensor_torch._ops.quant import reference as quant
from brotensor_torch._ops.quant.formats import BLOCK_FORMATS, TUNED_FORMATS
from tests.support.backends import ALL
from tests.support.gguf_files import Type, finish
from tests.support.processes import python


def oracle(blocks, qtype):
    with numpy.errstate(invalid="ignore", over="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), Type[qtype]))


@pytest.mark.parametrize("qtype", BLOCK_FORMATS)
@pytest.mark.parametrize("on", ALL, ids=str)
def test_dequantize_equals_the_package_on_random_and_real_blocks(on, qtype):
    assert BLOCK_FORMATS[qtype] == (Type[qtype], *gguf.GGML_QUANT_SIZES[Type[qtype]])
    random = torch.randint(256, (333, 3 * BLOCK_FORMATS[qtype].bytes), dtype=torch.uint8)  # meets every code book entry
    real = [bt.gguf_quantize(torch.randn(8, 768), qtype)] if qtype in TUNED_FORMATS else []
    for blocks in (random, *real):
        with on.active():
            ours = bt.gguf_dequantize(blocks.to(on.device), qtype).cpu()
        for found in (ours, quant.gguf_dequantize(blocks, qtype)):
            torch.testing.assert_close(found, oracle(blocks, qtype), rtol=0, atol=0, equal_nan=True)


def test_every_type_that_the_package_expands_stays_packed():
    def expands(kind):
        try:
            return gguf.dequantize(numpy.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), numpy.uint8), kind).size > 1
        except NotImplementedError:
            return False

    assert {kind.name for kind in Type if expands(kind)} >= set(BLOCK_FORMATS)
    assert all(kind.name in BLOCK_FORMATS for kind in Type if expands(kind) and kind <= Type.NVFP4)


@pytest.mark.parametrize("qtype", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_small_blocks_are_the_packages_byte_for_byte(backend, qtype):
    weight = torch.randn(64, 256).half().float()
    assert numpy.array_equal(
        bt.gguf_quantize(weight.to(backend.device), qtype).cpu(), gguf.quantize(weight.numpy(), Type[qtype])
    )


# llama-quantize's relative RMS error on normal weights. The package cannot write these types.
@pytest.mark.parametrize(("qtype", "theirs"), [("Q4_K", 0.0714), ("Q5_K", 0.0361), ("Q6_K", 0.0177)])
def test_the_k_types_are_as_accurate_as_llama_quantize(qtype, theirs):
    weight = torch.randn(256, 2048) * 0.02
    assert (oracle(bt.gguf_quantize(weight, qtype), qtype) - weight).norm() / weight.norm() < 1.02 * theirs


@pytest.mark.parametrize(
    ("qtype", "theirs"), [("Q2_K", 0.2969), ("Q3_K", 0.1507), ("IQ4_NL", 0.0761), ("IQ4_XS", 0.0767), ("MXFP4", 0.1141)]
)
def test_the_other_searches_are_more_accurate_than_llama_quantize(qtype, theirs):
    weight = torch.randn(256, 2048) * 0.02
    assert (oracle(bt.gguf_quantize(weight, qtype), qtype) - weight).norm() / weight.norm() < theirs


METADATA = {
    "text": "naïve 日本語",
    "flag": True,
    "small": -3,
    "real": 0.5,
    "words": ["a", "", "b c"],
    "numbers": [1, 2, 3],
}
FLOATS = torch.arange(24.0).view(2, 3, 4)


def write(path, alignment=None, extra=None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in METADATA.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("f32", FLOATS.numpy())
    writer.add_tensor("f16", FLOATS[0, 0, :3].half().numpy())
    writer.add_tensor("bf16", gguf.quantize(FLOATS.numpy(), Type.BF16), raw_dtype=Type.BF16)
    writer.add_tensor("i32", FLOATS.int().numpy())
    for qtype in ("Q5_0", "Q6_K"):
        writer.add_tensor(
            qtype, bt.gguf_quantize(torch.arange(768.0).view(3, 256), qtype).numpy(), raw_dtype=Type[qtype]
        )
    if extra is not None:
        writer.add_tensor("extra", extra[0], raw_dtype=extra[1])
    finish(writer)
    return path


def assert_whole(file):
    assert METADATA.items() <= file.metadata.items()
    assert list(file.tensors) == ["f32", "f16", "bf16", "i32", "Q5_0", "Q6_K"]
    for name, wanted in {
        "f32": FLOATS,
        "f16": FLOATS[0, 0, :3].half(),
        "bf16": FLOATS.bfloat16(),
        "i32": FLOATS.int(),
    }.items():
        torch.testing.assert_close(file.tensors[name], wanted, rtol=0, atol=0)
    for qtype in ("Q5_0", "Q6_K"):
        packed = file.tensors[qtype]
        assert (packed.qtype, packed.shape) == (qtype, (3, 256))
        assert torch.equal(packed.blocks, bt.gguf_quantize(torch.arange(768.0).view(3, 256), qtype))


@pytest.mark.parametrize("alignment", [None, 8, 4096])
@pytest.mark.parametrize("mmap", [True, False])
def test_a_file_reads_back(tmp_path, alignment, mmap):
    assert_whole(bt.read_gguf(str(write(tmp_path / "a model.gguf", alignment)), mmap=mmap))


def test_tensors_that_are_not_mapped_outlive_their_file(tmp_path):
    file = bt.read_gguf(path := write(tmp_path / "m.gguf"), mmap=False)
    path.write_bytes(b"")
    assert_whole(file)
    assert file.tensors["f32"].untyped_storage().resizable()


@pytest.mark.parametrize("cut", [True, False])
def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, cut):
    path = write(tmp_path / "m.gguf", extra=(numpy.zeros(99999, numpy.float32), None))
    os.utime(path, (0, 0))
    with pytest.raises(bt.GGUFError, match="it changed while it was being read"), open_gguf(path) as header:
        path.write_bytes(b"" if cut else path.read_bytes())
        header.tensors["extra"].read(mapped=False)


def test_tensors_are_mapped_and_a_write_stays_private(tmp_path):
    path = write(tmp_path / "m.gguf")
    before, tensors = path.read_bytes(), bt.read_gguf(path).tensors
    offsets = {t.name: t.data_offset for t in gguf.GGUFReader(path).tensors}
    assert tensors["Q6_K"].blocks.data_ptr() - tensors["f32"].data_ptr() == offsets["Q6_K"] - offsets["f32"]
    tensors["f32"].zero_()
    assert path.read_bytes() == before


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_opens_by_any_shard_and_names_a_missing_one(tmp_path, small_first_shard):
    write(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    shards = sorted(tmp_path.iterdir())
    for shard in shards:
        assert_whole(bt.read_gguf(shard))
    shards[1].unlink()
    with pytest.raises(bt.GGUFError, match=f"shard 2 of {len(shards)} is missing: {shards[1].name}"):
        bt.read_gguf(shards[0])
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(bt.GGUFError, match="does not say that it is shard 2"):
        bt.read_gguf(shards[0])
    with pytest.raises(bt.GGUFError, match="its name must end in"):
        bt.read_gguf(shards[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("qtype", ["Q3_K", "IQ1_M", "NVFP4"])
def test_a_quantised_tensor_is_read_as_its_blocks(tmp_path, qtype):
    blocks = torch.randint(256, (2, BLOCK_FORMATS[qtype].bytes), dtype=torch.uint8)
    read = bt.read_gguf(write(tmp_path / "m.gguf", extra=(blocks.numpy(), Type[qtype]))).tensors["extra"]
    assert read.qtype == qtype and torch.equal(read.blocks, blocks) and read.shape == oracle(blocks, qtype).shape


def header(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def one_tensor(shape, code, offset=0):
    return header(1, 0) + text(b"t") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, code, offset) + bytes(200)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a GGUF file: it is empty"),
        (b"PK\x03\x04 and so on", "not a GGUF file: it starts with b'PK"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (header(0, 0, 1), "version 1 is not supported"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (header(2**63, 0), "truncated or damaged: the header"),
        (header(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**40), "truncated or damaged: the key 'k'"),
        (header(0, 1) + text(b"k") + struct.pack("<IQ", 13, 0), "unknown value type 13"),
        (header(0, 1) + text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "nests arrays"),
        (header(0, 2) + (text(b"k") + struct.pack("<IB", 0, 1)) * 2, "the key 'k' appears twice"),
        (header(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "general.alignment must be"),
        (one_tensor([33], 8), "not whole Q8_0 blocks"),
        (one_tensor([1000], 0), "truncated or damaged: the tensor 't'"),
        (one_tensor([0, 2**63], 0), "impossible shape"),
        (one_tensor([1], 0, 4), "not aligned to 32"),
        (one_tensor([1], 999), "unknown type 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (path := tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(bt.GGUFError, match=f"bad.gguf: .*{cause}"):
        bt.read_gguf(path)


def sparse(path, content, size):
    with open(path, "wb") as file:
        file.write(content)
        file.truncate(size)
    return path


def test_a_file_of_four_times_the_memory_opens(tmp_path):
    count = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    (t,) = bt.read_gguf(sparse(tmp_path / "m.gguf", one_tensor([count], 0), 4 * count + 64)).tensors.values()
    t[-2] = 3
    assert len(t) == count and t[-3:].tolist() == [0, 3, 0]
    for read in (bt.read_gguf, bt.load_gguf):
        with pytest.raises(bt.GGUFError, match=f"its tensors take {4 * count} bytes, .* pass mmap=True"):
            read(tmp_path / "m.gguf", mmap=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_damaged_count_in_a_large_file_is_refused_within_a_memory_cap(tmp_path):
    def key(kind, *rest):
        return header(2, 1) + text(b"k") + struct.pack("<I" + "IQ"[-len(rest) :], kind, *rest)

    damaged = {
        "takes the header past 16777216 values": [
            key(9, 0, 2**31),
            key(9, 8, 2**28),
            key(9, 9, 2**27),
            header(2**27, 0),
        ],
        "takes the header past 268435456 bytes": [key(8, 2**31)],
        "appears twice": [key(9, 6, 2**23), key(8, 2**27), header(0, 2**23)],
        "has a name of 2147483648 bytes": [header(0, 1) + struct.pack("<Q", 2**31)],
        "cannot be mapped": [one_tensor([2**29], 0)],
    }
    cases = [(content, cause) for cause, contents in damaged.items() for content in contents]
    causes = {str(sparse(tmp_path / f"{i}.gguf", content, 2**32)): cause for i, (content, cause) in enumerate(cases)}
    code = f"""if True:
        import resource, pytest, brotensor_torch as bt
        from benchmarks.resident import resident_bytes
        resource.setrlimit(resource.RLIMIT_AS, (resident_bytes("VmSize") + 2**25,) * 2)
        for path, cause in {causes!r}.items():
            with pytest.raises(bt.GGUFError, match=cause):
                bt.read_gguf(path)
            print("refused")
    """
    assert python(code) == ["refused"] * len(cases)


def test_a_pipe_is_refused():
    reading, writing = os.pipe()
    with pytest.raises(bt.GGUFError, match="it must be a regular file"):
        bt.read_gguf(f"/dev/fd/{reading}")
    os.close(reading), os.close(writing)


@pytest.mark.parametrize(
    ("tokens", "named", "ends"),
    [
        ("a <|end_of_text|> <|eom_id|> <|eot_id|> <|python_tag|>", {"eos": 3}, "<|eot_id|> <|end_of_text|> <|eom_id|>"),
        ("<|endoftext|> <|im_start|> <|im_end|> <|fim_prefix|>", {"eos": 2}, "<|im_end|> <|endoftext|>"),
        ("<|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>", {}, "<|fim_pad|> <|repo_name|> <|file_sep|>"),
        ("a b c <|fim_pad|>", {"eot": 0, "eom": 1, "fim_pad": 2, "eos": 4}, "a b c"),
        ("</s> <|end|> <|call|>", {}, "</s> <|end|> <|call|>"),
        ("<|end|> <|return|> <|call|>", {}, "<|return|> <|call|>"),
        ("<|end|> <|flush|> <|calls|>", {}, "<|flush|> <|calls|>"),
        ("</s> <eos> <turn|> <|tool_response>", {}, "<eos> <turn|> <|tool_response>"),
    ],
)
def test_the_end_tokens_are_llama_cpps(tokens, named, ends):
    metadata = {f"tokenizer.ggml.{role}_token_id": i for role, i in named.items()}
    file = bt.GGUFFile(metadata | {"tokenizer.ggml.tokens": tokens.split()}, {})
    assert [tokens.split()[i] for i in file.end_tokens] == ends.split()


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "good.gguf")


def test_every_truncation_is_refused(good):
    content, path = good.read_bytes(), good.with_name("cut.gguf")
    last = gguf.GGUFReader(good).tensors[-1]
    for size in range(4, last.data_offset + last.n_bytes):
        path.write_bytes(content[:size])
        with pytest.raises(bt.GGUFError, match="truncated"):
            bt.read_gguf(path)


EDGE_WORDS = st.sampled_from([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).map(lambda word: word.to_bytes(8, "little"))


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(4, 560), st.binary(min_size=1, max_size=4) | EDGE_WORDS), min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(good, edits):
    content, path = bytearray(good.read_bytes()), good.with_name("damaged.gguf")
    for at, patch in edits:
        content[at : at + len(patch)] = patch
    path.write_bytes(content)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensors = bt.read_gguf(path).tensors.values()
    except bt.GGUFError as error:
        assert str(error).startswith(str(path))
    else:
        for t in tensors:
            if isinstance(t, bt.PackedTensor):
                assert t.blocks.numpy().tobytes() in content
