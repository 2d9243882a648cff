"""The tokens that end a text, by llama.cpp's rules (its `llama-vocab.cpp`).

A file's keys name few of them, and often not the one that ends a chat model's turn. The rest are known by their text.
"""

from typing import Any

_ENDS = {
    # Of a text.
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[e~["),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
    # Of a turn or a message.
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|flush|>", "<turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]"),
    # Of a call to a tool.
    *("<|call|>", "<|calls|>", "<|tool_response>"),
}

# The roles that end a text, each with the spellings that stand in for its key where a file has none.
_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def token_id(metadata: dict[str, Any], role: str) -> int | None:
    """The token that a file names for a role, such as "bos". One outside its vocabulary counts as none."""
    value, tokens = metadata.get(f"tokenizer.ggml.{role}_token_id"), metadata.get("tokenizer.ggml.tokens")
    if type(value) is not int or value < 0 or (isinstance(tokens, list) and value >= len(tokens)):
        return None
    return value


def end_tokens(metadata: dict[str, Any]) -> list[int]:
    """With the file's own end-of-sequence token first."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    ids = {text: i for i, text in enumerate(tokens) if isinstance(text, str)} if isinstance(tokens, list) else {}
    found = []
    for role, spellings in _ROLES.items():
        if (named := token_id(metadata, role)) is not None:
            found.append(named)
        elif spelled := [ids[text] for text in spellings if text in ids]:
            found.append(min(spelled))
    found += sorted(ids[text] for text in _ENDS if text in ids)

    # In these vocabularies, "<|end|>" parts the messages of one reply, and "</s>" is ordinary text.
    exempt = set()
    if ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        exempt.add(ids.get("<|end|>"))
    if "<|tool_response>" in ids:
        exempt.add(ids.get("</s>"))
    return [i for i in dict.fromkeys(found) if i not in exempt]
