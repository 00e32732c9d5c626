"""Splits text into words, so that two texts compare whatever their case and punctuation."""

import unicodedata

import regex

# Chinese, Japanese, Thai and their neighbours put no spaces between words, so each letter is one.
UNSPACED = r"[\p{L}&&[\p{lb=Ideographic}\p{scx=Hira}\p{scx=Kana}\p{lb=Complex_Context}]]"
# Here `\w` takes in vowel signs and accents, at which the standard `re` would cut a word.
SPELLED = rf"[[\p{{L}}\p{{N}}_]--{UNSPACED}][[\w\p{{N}}]--{UNSPACED}]*"
# The first kind is the last one's usual case, and is found in half the time.
WORD = regex.compile(
    rf"[a-z]++(?![\w\p{{N}}])|{UNSPACED}\p{{M}}*|\d+(?:\.\d+)+|{SPELLED}", regex.V1
)
# NFKC would make 22 of 2², and two numbers of ½.
NORMALIZED = regex.compile(r"\P{No}+")


def split_words(text: str) -> list[str]:
    if not text.isascii():
        text = NORMALIZED.sub(lambda part: unicodedata.normalize("NFKC", part[0]), text)
    return WORD.findall(text.casefold())
