"""What a tokenizer makes of some made-up texts, so that a published one can be held against it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec import Struct

PROSE = (
    "The ferry left the harbour at seven in the morning, and by noon the island was in sight. "
    "Most of the passengers had come for the birds, which nest on the cliffs from April to July. "
    "A guide met them on the pier and explained the rules: stay on the path, close every gate, and "
    "be back before the tide turns. The walk to the lighthouse took about two hours. On the way, "
    "a boy asked why the sea is salty. The guide said that rivers carry small amounts of salt from "
    "the rocks, and that it stays behind when the water evaporates. In the evening they sailed "
    "home, tired and happy, and everyone agreed to come back the next year."
)
TEXTS = (
    PROSE,
    " It's 1,204.50 kg, isn't it?\n\ndef f(x):\n    return x[0]\t# 2031-07-09",
    "Grüße aus Zürich, señor. Где вокзал? Καλημέρα.",
    "今日は雨です。火车几点开? 안녕하세요",
    "مرحبا بالعالم नमस्ते दुनिया 🙂",
)
CONVERSATION = (
    {"role": "user", "content": "What is the capital of Peru?"},
    {"role": "assistant", "content": "Lima."},
    {"role": "user", "content": "And of Japan?"},
)
_MOST_ADDED = 64


class Tokens(Struct, frozen=True):
    texts: dict[str, list[int]]
    """With whatever the tokenizer puts before and after a text."""
    conversation: list[int] | None
    """Through the chat template, up to where the answer begins."""
    first: int | None
    stop: int | None


def undated(template: str) -> str:
    """A chat template may tell the date, which is another when a job is retried."""
    return "{% macro strftime_now(layout) %}today{% endmacro %}" + template


def is_tokenizer(source: Any) -> bool:
    return any(cls.__name__ == "PreTrainedTokenizerBase" for cls in type(source).__mro__)


def of(tokenizer: Any, texts: Iterable[str] | None = None) -> Tokens:
    if texts is None:
        added = sorted(tokenizer.added_tokens_decoder.items())[-_MOST_ADDED:]
        texts = *TEXTS, *(token.content for _, token in added)
    conversation = None
    with suppress(Exception):  # It has no template, or one for other messages.
        text = tokenizer.apply_chat_template(
            list(CONVERSATION),
            tokenize=False,
            add_generation_prompt=True,
            chat_template=undated(tokenizer.get_chat_template()),
        )
        conversation = tokenizer.encode(text, add_special_tokens=False)
    encoded = {text: tokenizer.encode(text) for text in texts}
    return Tokens(encoded, conversation, tokenizer.bos_token_id, tokenizer.eos_token_id)
