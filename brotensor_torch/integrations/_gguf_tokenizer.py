"""`load_gguf_tokenizer`: a transformers tokenizer that cuts text as llama.cpp does for the same file."""

import os
from typing import Any, NamedTuple

from .._gguf.reader import GGUFError, open_gguf
from .._gguf.tokens import end_tokens, token_id
from ._gguf_keys import Unsuitable
from ._gguf_source import locate

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _whole_words(letter: str, digits: int) -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(suffix: str, digits: int) -> str:
    """A capital starts a word. llama.cpp knows the case of ASCII letters alone."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = rf"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _WordRule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts what the one before it left
    # A word of the vocabulary is one token whatever the merges say, and a text starts with the BOS token.
    like_llama3: bool = False


# By the names that `tokenizer.ggml.pre` may have.
_WORD_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2": _WordRule((_GPT2,)),
        "smollm": _WordRule((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _WordRule((_whole_words(r"\p{L}", 3),), like_llama3=True),
        "dbrx smaug-bpe": _WordRule((_whole_words(r"\p{L}", 3),)),
        "qwen2 deepseek-r1-qwen": _WordRule((_whole_words(r"\p{L}", 1),)),
        "qwen35": _WordRule((_whole_words(r"\p{L}\p{M}", 1),)),
        "tekken pixtral": _WordRule((_cased_words("", 1),), like_llama3=True),
        "gpt-4o": _WordRule((_cased_words(f"(?:{_SUFFIX})?", 3),)),
    }.items()
    for name in names.split()
}


class _Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self.metadata = metadata
        # A piece may be cut within a character.
        listed = self.table("tokens", str)
        self.tokens = [token.encode(errors="surrogateescape").decode(errors="replace") for token in listed]
        self.ids = {token: i for i, token in enumerate(self.tokens)}
        self.kinds = self.per_token("token_type", int, _NORMAL)

    def table(self, name: str, kind: type) -> list[Any]:
        values = self.metadata.get(f"tokenizer.ggml.{name}")
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
            raise Unsuitable(f"tokenizer.ggml.{name} must be a list of {kind.__name__}, got {values!r:.80}")
        return values

    def per_token(self, name: str, kind: type, default: Any) -> list[Any]:
        if f"tokenizer.ggml.{name}" not in self.metadata:
            return [default] * len(self.tokens)
        if len(values := self.table(name, kind)) != len(self.tokens):
            raise Unsuitable(f"tokenizer.ggml.{name} must have {len(self.tokens)} entries, got {len(values)}")
        return values

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(value := self.metadata.get(f"tokenizer.ggml.{name}", default), bool):
            raise Unsuitable(f"tokenizer.ggml.{name} must be a bool, got {value!r:.80}")
        return value


def _byte_pairs(vocabulary: _Vocabulary, rule: _WordRule) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    pairs = (
        (merge[:cut], merge[cut + 1 :]) for merge in vocabulary.table("merges", str) if (cut := merge.find(" ", 1)) > 0
    )
    merges = [(a, b) for a, b in pairs if vocabulary.ids.keys() >= {a, b, a + b}]
    core = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=rule.like_llama3))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    return core


def _sentence_pieces(vocabulary: _Vocabulary) -> Any:
    """SentencePiece joins the two neighbours that make the best-scored piece, which is a list of merges."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    ids, scores = vocabulary.ids, vocabulary.per_token("scores", float, 0.0)
    # Among equal scores it joins the leftmost, so a run of spaces grows from its start: the longest piece first.
    pieces = sorted(ids, key=lambda piece: (-scores[ids[piece]], -len(piece)))
    cuts = ((piece[:i], piece[i:]) for piece in pieces for i in range(len(piece) - 1, 0, -1))
    core = Tokenizer(models.BPE(ids, [(a, b) for a, b in cuts if a in ids and b in ids], byte_fallback=True))
    spaces: list[Any] = [normalizers.Replace(" ", _SPACE)]
    text: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.flag("add_space_prefix", True):
        spaces.insert(0, normalizers.Prepend(_SPACE))
        text.append(decoders.Strip(" ", 1))
    core.normalizer, core.decoder = normalizers.Sequence(spaces), decoders.Sequence(text)
    return core


def _whole_tokens(vocabulary: _Vocabulary) -> list[Any]:
    """Those that are found in a text before it is cut into words."""
    from tokenizers import AddedToken

    name, ends = str(vocabulary.metadata.get("general.name")).lower(), set(end_tokens(vocabulary.metadata))
    is_phi3 = "phi-3" in name or "phi3" in name  # whose tokens take the blanks after them
    return [
        AddedToken(
            token,
            special=kind != _USER_DEFINED or i in ends,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for i, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or i in ends
    ]


def _framing(vocabulary: _Vocabulary, roles: dict[str, int], adds_bos: bool) -> Any:
    from tokenizers import processors

    added = [role for role, usual in (("bos", adds_bos), ("eos", False)) if vocabulary.flag(f"add_{role}_token", usual)]
    if missing := [role for role in added if role not in roles]:
        raise Unsuitable(
            f"tokenizer.ggml.add_{missing[0]}_token is set, but tokenizer.ggml.{missing[0]}_token_id names none"
        )

    def framed(text: str) -> list[str]:
        return [part for part in ("bos", text, "eos") if part == text or part in added]

    tokens = [{"id": role, "ids": [roles[role]], "tokens": [vocabulary.tokens[roles[role]]]} for role in added]
    return processors.TemplateProcessing(framed("$A"), framed("$A") + framed("$B"), tokens)


def _chat_template(metadata: dict[str, Any]) -> Any:
    key = "tokenizer.chat_template"
    named = {name.removeprefix(f"{key}."): text for name, text in metadata.items() if name.startswith(f"{key}.")}
    return named | ({"default": metadata[key]} if key in metadata else {}) if named else metadata.get(key)


def tokenizer_of(metadata: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast

    model, name = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if model not in ("gpt2", "llama"):
        raise Unsuitable(f"the tokenizer {model!r:.80} is not supported, only gpt2 and llama")
    if model == "gpt2" and name not in list(_WORD_RULES):
        raise Unsuitable(
            f"the word rule (tokenizer.ggml.pre) {name!r:.80} is not supported, only {', '.join(_WORD_RULES)}"
        )
    vocabulary = _Vocabulary(metadata)
    core = _byte_pairs(vocabulary, _WORD_RULES[name]) if model == "gpt2" else _sentence_pieces(vocabulary)  # type: ignore[index]
    core.add_tokens(_whole_tokens(vocabulary))

    usual = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2} if model == "llama" else {}
    keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    roles = {role: i for role, key in keys.items() if (i := token_id(usual | metadata, key)) is not None}
    core.post_processor = _framing(vocabulary, roles, model == "llama" or _WORD_RULES[name].like_llama3)  # type: ignore[index]
    # transformers would find any token that has a role in a text, as llama.cpp does not.
    whole = core.get_added_tokens_decoder()
    options: dict[str, Any] = {f"{role}_token": whole[i] for role, i in roles.items() if i in whole}
    if type(context := metadata.get(f"{metadata.get('general.architecture')}.context_length")) is int:
        options["model_max_length"] = context
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_chat_template(metadata),
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **options,
    )


def load_gguf_tokenizer(
    path: str | os.PathLike[str], *, gguf_file: str | None = None, revision: str | None = None
) -> Any:
    """A GGUF file's tokenizer, with its chat template, as a transformers one. It gives llama.cpp's tokens.

    It pads on the left, for `generate`. The arguments are as for `load_gguf`.

    Raises:
        GGUFError: for a damaged file, a tokenizer other than SentencePiece or byte pairs, or an unknown word rule.
    """
    path = locate("load_gguf_tokenizer", path, gguf_file, revision)
    with open_gguf(path) as header:
        metadata = header.metadata
    try:
        return tokenizer_of(metadata)
    except Unsuitable as error:
        raise GGUFError(f"{path}: {error}") from None
