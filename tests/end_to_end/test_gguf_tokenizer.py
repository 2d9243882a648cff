"""`load_gguf_tokenizer`, and finding a file by its name on the Hub."""

import os
import random
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import brotensor_torch as bt
from brotensor_torch.integrations._gguf_keys import Unsuitable
from brotensor_torch.integrations._gguf_tokenizer import tokenizer_of
from tests.support.gguf_files import edited

PIECES = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
SENTENCE_PIECES = {"model": "llama", "tokens": PIECES, "token_type": [2, 3, 3, 6, 6] + [1] * 7}
SENTENCE_PIECES |= {"scores": [0.0] * 9 + [-2.0, -1.0, -3.0]}
BYTE_PAIRS = {"model": "gpt2", "pre": "qwen2", "tokens": ["<b>", "ab", "abc", *sorted(ByteLevel.alphabet())]}
BYTE_PAIRS |= {"merges": ["a b"], "bos_token_id": 0, "token_type": [3] + [1] * 258}


def tokenizer(fields, other=(), **changes):
    return tokenizer_of({f"tokenizer.ggml.{key}": value for key, value in (fields | changes).items()} | dict(other))


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer(text)["input_ids"])


def test_sentence_pieces_join_by_score_and_fall_back_to_bytes():
    ours = tokenizer(SENTENCE_PIECES)
    assert pieces(ours, "abc é") == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert ours.decode(ours("abc é")["input_ids"], skip_special_tokens=True) == "abc é"
    assert pieces(ours, " a</s>a") == ["<s>", "▁", "▁a", "</s>", "▁a"]
    bare = tokenizer(SENTENCE_PIECES, add_space_prefix=False, add_bos_token=False, add_eos_token=True)
    assert pieces(bare, "a a") == ["a", "▁a", "</s>"]
    assert pieces(tokenizer(SENTENCE_PIECES, {"general.name": "Phi3"}), "</s>  a") == ["<s>", "</s>", "▁a"]


def test_llama_3_starts_with_its_first_token_and_takes_whole_words():
    assert pieces(tokenizer(BYTE_PAIRS), "abc") == ["ab", "c"]
    assert pieces(tokenizer(BYTE_PAIRS, pre="llama-bpe"), "abc") == ["<b>", "abc"]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "He|'|S| 12345| camelCase| e|\u0301|\n"),
        ("smollm", "He|'|S| |1|2|3|4|5| camelCase| e|\u0301|\n"),
        ("llama-bpe", "He|'S| |123|45| camelCase| e|\u0301\n"),
        ("qwen2", "He|'S| |1|2|3|4|5| camelCase| e|\u0301\n"),
        ("qwen35", "He|'S| |1|2|3|4|5| camelCase| e\u0301|\n"),
        ("tekken", "He|'S| |1|2|3|4|5| camel|Case| e\u0301|\n"),
        ("gpt-4o", "He'S| |123|45| camel|Case| e\u0301|\n"),
    ],
)
def test_word_rules(rule, words):
    text = words.replace("|", "")
    found = tokenizer(BYTE_PAIRS, pre=rule).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[first:end] for _, (first, end) in found) == words


def test_named_chat_templates():
    ours = tokenizer(BYTE_PAIRS, {"tokenizer.chat_template": "{{ bos_token }}a", "tokenizer.chat_template.rag": "b"})
    chat = [{"role": "user", "content": ""}]
    assert [ours.apply_chat_template(chat, chat_template=name, tokenize=False) for name in (None, "rag")] == [
        "<b>a",
        "b",
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": "bert"}, "the tokenizer 'bert' is not supported"),
        ({"pre": "jais"}, "the word rule .* 'jais' is not supported, only gpt-2"),
        ({"pre": None}, "the word rule .* None is not supported"),
        ({"merges": 3}, "tokenizer.ggml.merges must be a list of str, got 3"),
        ({"token_type": [1]}, "token_type must have 259 entries, got 1"),
        ({"add_eos_token": True}, "add_eos_token is set, but tokenizer.ggml.eos_token_id names none"),
    ],
)
def test_refusals(change, reason):
    with pytest.raises(Unsuitable, match=reason):
        tokenizer(BYTE_PAIRS | change)


def test_smollm2s_is_the_published_one_also_once_it_is_saved(packed, smollm2, tmp_path):
    ours, theirs = bt.load_gguf_tokenizer(packed[0]), transformers.AutoTokenizer.from_pretrained(smollm2)
    ours.save_pretrained(tmp_path)
    texts = ["In 1969,  naïve 日本語 <|im_end|>\n\n  x=12345", "Hi"]
    chat = [{"role": "user", "content": texts[0]}]
    for each in (ours, transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert each(texts, padding=True) == theirs(texts, padding=True, padding_side="left")
        assert each.apply_chat_template(chat) == theirs.apply_chat_template(chat)
        assert each.decode(each(texts[0])["input_ids"]) == texts[0]
    with pytest.raises(bt.GGUFError, match=r"bad\.gguf: the word rule"):
        bt.load_gguf_tokenizer(edited(packed[0], tmp_path / "bad.gguf", {"tokenizer.ggml.pre": "jais"}))


def test_a_file_is_found_in_a_folder_and_on_the_hub_with_its_shards(packed, monkeypatch):
    path, asked = packed[0], []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *names, revision: asked.append((*names, revision)) or path
    )
    assert bt.load_gguf(path.parent, gguf_file=path.name, mmap=True).config.num_hidden_layers == 30 and not asked
    assert bt.load_gguf("some/model", gguf_file="m.gguf", mmap=True).config.num_hidden_layers == 30
    assert bt.load_gguf_tokenizer("some/model", gguf_file="q/m-00002-of-00002.gguf", revision="v2").eos_token_id == 2
    shards = [("some/model", f"q/m-0000{number}-of-00002.gguf", "v2") for number in (1, 2)]
    assert asked == [("some/model", "m.gguf", None), *shards]
    with pytest.raises(ValueError, match="load_gguf: revision needs a Hub name and gguf_file, got 'v2'"):
        bt.load_gguf(path, revision="v2")
    with pytest.raises(ValueError, match="path must be a folder or a Hub name"):
        bt.load_gguf(path, gguf_file="m.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "phi-3",
        "llama-bpe",
        "gpt-2",
        "qwen2",
        "qwen35",
        "llama-bpe as tekken",
        "llama-bpe as gpt-4o",
        "gpt-2 as smollm",
    ],
)
def test_random_text_gives_llama_cpps_tokens(name, tmp_path):
    """On the vocabularies in a checkout of llama.cpp, which `LLAMA_CPP_SOURCE` names."""
    llama_cpp = pytest.importorskip("llama_cpp")
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("LLAMA_CPP_SOURCE is not set")
    vocabulary, _, rule = name.partition(" as ")
    path = Path(os.environ["LLAMA_CPP_SOURCE"], f"models/ggml-vocab-{vocabulary}.gguf")
    path = edited(path, tmp_path / "m.gguf", {"tokenizer.ggml.pre": rule}) if rule else path
    ours, peer = bt.load_gguf_tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)

    parts = [
        *" " * 9,
        *"\n\t\r'/.,!-_=0123456789aeistTSé\u0301日本語ж🦙",
        "'ll",
        "The",
        " quick",
        "HTTPServer",
        "    ",
        "=" * 9,
    ]
    parts += list(ours.get_added_vocab())[:40:4]
    draw = random.Random(0)
    for _ in range(3000):
        text = "".join(draw.choices(parts, k=draw.randrange(30)))
        assert ours(text)["input_ids"] == peer.tokenize(text.encode(), special=True), repr(text)
