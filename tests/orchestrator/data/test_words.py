import pytest

from orchestrator.data.words import split_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It's 3.14, or (so) snake_case.", "it s 3.14 or so snake_case"),
        ("STRAẞE Cafe\u0301 \uff27\uff30\uff35", "strasse café gpu"),
        ("2² is not 22, nor ½ 2", "2² is not 22 nor ½ 2"),
        ("भारत की राजधानी दिल्ली है।", "भारत की राजधानी दिल्ली है"),
        ("தமிழ் மொழி!", "தமிழ் மொழி"),
        ("كَتَبَ، كُتُب", "كَتَبَ كُتُب"),
        ("디스크가 가득 찼다.", "디스크가 가득 찼다"),
        ("GPU显存3.5倍、𠮷のデータ。", "gpu 显 存 3.5 倍 𠮷 の デ ー タ"),
        ("ที่นี่ ខ្មែរ", "ที่ นี่ ខ្ មែ រ"),
        ("\u2764\ufe0f \u2026", ""),
    ],
)
def test_words_are_whole_in_any_script(text, words):
    assert split_words(text) == words.split()
