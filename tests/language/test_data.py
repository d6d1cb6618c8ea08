import pytest

from purejaxppo.language.data import read_demonstrations, read_preferences, read_prompts

USER, REPLY = {"role": "user", "content": "It"}, {"role": "assistant", "content": "good"}
OTHER = {"role": "assistant", "content": "bad"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Café\u2028x\nIt\n"),
        ("a.TXT", "\ufeffCafé\u2028x \r\n\r\nIt"),
        ("a.txt", "Café\u2028x\rIt\r"),
        ("a.jsonl", '\ufeff{"prompt": "Café\u2028x"}\r\n \r\n\ufeff{"prompt": "It"}'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [x.columns["prompt"] for x in read_prompts(tmp_path / name)] == ["Café\u2028x", "It"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "It",}', "not JSON"),
        (b'["It"]', "one object"),
        (b'{"question": "It"}', r"no \"prompt\". Its keys are \['question'\]"),
        (b'{"prompt": 3}', "must be a string"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": [{"from": "human", "value": "It"}]}', '"role" and "content"'),
        (b'{"prompt": [{"role": "assistant", "content": "It"}]}', "ends with the assistant"),
        (b'{"prompt": "a", "prompt": "b"}', "set twice"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        ('{"prompt": "é"}'.encode("cp1252"), "not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "not UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * 10_000_001, "over 10,000,000 characters", id="long"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "It"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{message}"):
        read_prompts(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
        {"chosen": [USER, REPLY], "rejected": [USER, OTHER]},
        {"prompt": "It", "chosen": [USER, REPLY], "rejected": [USER, OTHER], "score": 3},
        {"prompt": [USER], "chosen": [USER, REPLY], "rejected": [USER, OTHER]},
    ],
)
def test_the_layouts_of_preferences_agree(row):
    columns = read_preferences([row])[0].columns
    assert (columns["chosen"], columns["rejected"]) == ([USER, REPLY], [USER, OTHER])


@pytest.mark.parametrize(
    ("read", "row", "message"),
    [
        (read_demonstrations, {"prompt": "It"}, "exactly one of"),
        (read_demonstrations, {"prompt": "It", "completion": [REPLY]}, "both be strings"),
        (read_demonstrations, {"prompt": "It", "completion": " bad", "label": False}, "label"),
        (read_demonstrations, {"messages": [USER]}, "no reply"),
        (read_preferences, {"prompt": "It", "chosen": "a"}, 'no "rejected"'),
        (read_demonstrations, {"messages": [USER, REPLY], "label": 0}, "label"),
        (read_demonstrations, {"messages": [USER, REPLY], "tools": [{}]}, '"tools" is not'),
        (read_demonstrations, {"prompt": "It", "completion": "It was"}, "come twice"),
        (
            read_demonstrations,
            {"prompt": [USER, REPLY, USER], "completion": [REPLY | {"role": "Assistant"}]},
            'whose role is "assistant"',
        ),
        (read_preferences, {"prompt": "It", "chosen": "It is", "rejected": "It was"}, "come twice"),
        (read_preferences, {"question": "It", "chosen": "good", "rejected": "bad"}, "same prompt"),
        (
            read_preferences,
            {"chosen": [USER, REPLY], "rejected": [USER | {"content": "The"}, OTHER]},
            "same prompt",
        ),
    ],
)
def test_a_row_in_no_layout_is_refused(read, row, message):
    with pytest.raises(ValueError, match=rf"\[0\]: .*{message}"):
        read([row])
