"""Which split a file's name gives it to."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

HELD_OUT = "held out"
"""Named for validation or for the test, without saying which."""
SPLIT_WORDS = {
    "train": ("train", "training", "trn", "训练"),
    "validation": ("validation", "valid", "val", "dev", "validate", "devel", "development", "验证"),
    "test": ("test", "testing", "tst", "blind", "unseen", "测试"),
    HELD_OUT: ("eval", "evaluation", "heldout", "holdout", "评估"),
}
SPLIT_OF = {word: split for split, words in SPLIT_WORDS.items() for word in words}
# What is written in one word with a split's name: `testset`, `mydev`, but not `latest`.
BEFORE = "my|new|news|final|full|mini|data|sft|all|hard|gold"
AFTER = "s|(data)?sets?|data|splits?|rows|cases?|files?|samples?|examples?|mini|[abv]"
SPLIT_WORD = re.compile("|".join(sorted(SPLIT_OF, key=len, reverse=True)))
COMPOUND = re.compile(f"({BEFORE})?(?P<splits>({SPLIT_WORD.pattern}){{1,3}})({AFTER})?")
WORD_BOUNDARY = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese has no spaces. Its word for a split stands before "set", "data" or the name's end.
UNSPACED_WORD = re.compile(r"(训练|验证|测试|评估)(集|数据|\b)")


def splits_named_by(path: Path, pattern: str = "") -> set[str]:
    """`test-00000.parquet` and `test/a.jsonl` name the test split.

    Words that the glob `pattern` spells were asked for, so they do not count.
    """
    folders = [_split_words(name) for name in path.parent.parts]
    # A folder such as `train_test_split` holds several splits, and is none of them.
    single = [words for words in folders if len({SPLIT_OF[word] for word in words}) == 1]
    words = sum(single, _split_words(path.name)) - _split_words(pattern)
    return {SPLIT_OF[word] for word in words}


def files_for(split: str, named: Mapping[Path, set[str]]) -> list[Path]:
    """Of files with the splits that each is named for, those that `split` takes."""
    if split == "train":
        return [path for path, splits in named.items() if splits <= {"train"}]
    split = "validation" if split == "validation" else "test"
    own = {p for p, splits in named.items() if split in splits and "train" not in splits}
    own = own or {path for path, splits in named.items() if splits == {HELD_OUT}}
    # In the folder of a whole dataset, a file with a plain name is more training data.
    whole = own and any("train" in splits for splits in named.values())
    return [path for path, splits in named.items() if path in own or not (splits or whole)]


def _split_words(name: str) -> Counter[str]:
    text = UNSPACED_WORD.sub(r" \1 ", WORD_BOUNDARY.sub(" ", name)).lower()
    words = re.sub(r"\b(held|hold) out", r"\1out", text).split()
    compounds = filter(None, map(COMPOUND.fullmatch, words))
    return Counter(word for match in compounds for word in SPLIT_WORD.findall(match["splits"]))
