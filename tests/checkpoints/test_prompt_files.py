import pytest

from keras_janus.datasets.prompts import read_prompts

PLAIN = {"a cat, asleep": ["a cat, asleep"], "un café": ["un café"]}
NAMED = {"cat": ["a cat, asleep", "a kitten"], "cup": ["un café"]}
BARE = {"bolt": ["bolt"], "wing nut": ["wing nut"]}
FILLED = {"bolt": ["a bolt", "bolt, close"], "wing_nut": ["a wing nut", "wing nut, close"]}
FILES = [
    ("labels.txt", "0 bolt\n1 wing nut\n", BARE),
    ("p.txt", "1 - bolt\n2 - wing nut\n", BARE),
    ("p.txt", "0,bolt\n1,wing nut\n", BARE),
    ("p.txt", "\"bolt\",\n'wing nut'\n", BARE),
    ("p.txt", "0 cat: a cat, asleep\n1 cat: a kitten\n2 cup: un café\n", NAMED),
    ("p.txt", "n01440764 tench\n", {"n01440764 tench": ["tench"]}),
    ("p.txt", "a {}\n{label}, close\nbolt\nwing_nut\n", FILLED),
    ("p.txt", "Template: a %s\n[CLASS], close\n\n0 bolt\n1 wing_nut\n", FILLED),
    ("p.txt", "bolt: a {}\nbolt: {}, close\nwing_nut: a {}\nwing_nut: {0}, close", FILLED),
    ("p.json", '{"templates": ["a {}", "{}, close"], "classes": ["bolt", "wing_nut"]}', FILLED),
    ("p.txt", "{} alone\nbolt\n", {"bolt": ["bolt alone"]}),
    ("p.txt", "a cat, asleep\nun café", PLAIN),
    ("p.txt", "# Pets: and more\r\n\r\n a cat, asleep \r\nun café\r\nun café\r\n", PLAIN),
    ("p.md", "- a\xa0cat,  asleep\n- un café\n", PLAIN),
    ("p.csv", '"a cat, asleep"\nun café\n', PLAIN),
    ("p.csv", 'Prompt\n"a cat, asleep"\nun café\n', PLAIN),
    ("p.json", '["a cat, asleep", "un café"]', PLAIN),
    ("p.txt", "cat: a cat, asleep\ncup : un café\ncat: a kitten\n", NAMED),
    ("p.tsv", "cat\ta cat, asleep\ncat\ta kitten\ncup\tun café\n", NAMED),
    ("p.csv", 'label,prompt\ncat,"a cat, asleep"\ncat,a kitten\ncup,un café\n', NAMED),
    ("p.csv", "Pets;;\nText;Class;\na cat, asleep;cat;\n;;\na kitten;cat;\nun café;cup;", NAMED),
    ("p.json", '{"cat": ["a cat, asleep"], "cup": "un café", "cat": "a kitten"}', NAMED),
    ("p.txt", '```json\n// Pets\n["a cat, asleep", "un café"]\n```\n', PLAIN),
    ("p.txt", "photo\ntext\n", {"photo": ["photo"], "text": ["text"]}),
]


@pytest.mark.parametrize(("name", "text", "expected"), FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_write_them(name, text, expected, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert list(read_prompts(tmp_path / name).items()) == list(expected.items())


def test_a_colon_in_some_lines_is_part_of_the_prompt(tmp_path, caplog):
    (tmp_path / "p.txt").write_text("a cat\na sign: stop\n")
    assert list(read_prompts(tmp_path / "p.txt")) == ["a cat", "a sign: stop"]
    assert "'a sign: stop'" in caplog.text


@pytest.mark.parametrize(
    ("text", "labels", "warning"),
    [
        ("0 bolt\n1 nut", ["bolt", "nut"], "'1 nut' is read as 'nut'"),
        ("3 bolt\n7 nut", ["3 bolt", "7 nut"], "'7 nut' is read as '7 nut'"),
        ("1 bolt\n2 bolts\n3 bolts", ["1 bolt", "2 bolts", "3 bolts"], "read as '3 bolts'"),
        ("0: bolt\n1: nut", ["0", "1"], "The labels are numbers"),
    ],
)
def test_what_became_of_a_leading_number_is_said(text, labels, warning, tmp_path, caplog):
    (tmp_path / "p.txt").write_text(text)
    assert list(read_prompts(tmp_path / "p.txt")) == labels
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "a photo of a {}\na drawing of a {}", "bare names.*'a photo of a {}'"),
        ("p.json", '{"template": "a {}", "cat": "a kitten"}', "bare names"),
        ("p.txt", "cat: a {colour} {}", "Received: 'a {colour} {}'"),
        ("p.txt", "# none yet\n", "no prompt"),
        ("p.txt", "cat, dog, bird", "one prompt or several"),
        ("p.yaml", "cat:\n  - a cat\n", "Received: 'cat:'"),
        ("p.csv", "cat,a cat\ndog,a dog\n", "line 1 .* needs the headings"),
        ("p.csv", "label,prompt\ncat,a cat, asleep\n", "line 2 .* in quotes"),
        ("p.csv", "label,prompt\ncat,\n", "line 2 must have one label and one prompt"),
        ("p.txt", "cat: a cat\nCat: a kitten", "'cat' and 'Cat'"),
        ("p.json", '{"cat": 3}', "Received: 3"),
        ("p.json", '["a cat",\n"a dog"', "line 2"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_prompts(tmp_path / name)
