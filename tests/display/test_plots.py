from dtrees.display.plots import format_table, truncate_label, wrap_text


def test_columns_align_with_wide_and_combining_characters():
    rows = [["東京", "1"], ["e\u0301", "大"], ["abc", "333"]]
    assert format_table(rows, str.rjust).splitlines() == [
        "東京    1",
        "e\u0301      大",
        "abc   333",
    ]


def test_wide_characters_count_as_two_columns():
    assert wrap_text("東京都港区 abcdef", 6, 5) == ["東京都", "港区", "abcdef"]
    assert truncate_label("一二三四五六七八九十", 14) == "一二...九十"


def test_long_text_is_elided_in_the_middle():
    assert wrap_text("a b c d e f g", 1, 5) == ["a", "b", "...", "f", "g"]
    assert truncate_label("abcdefghij", 7) == "ab...ij"
    assert truncate_label("", 7) == ""
