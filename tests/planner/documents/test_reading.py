import codecs
import json
import pickle

import pytest
import yaml

from shardplan import Plan, Request, Topology
from tests.support import CONFIGS
from tests.support.documents import YAML, refusal

DATA = yaml.safe_load(YAML)
JSON = json.dumps(DATA, indent=2)
CLEAN = Request.parse(DATA)


def edited(old, new, text=YAML):
    assert old in text
    return text.replace(old, new)


@pytest.mark.parametrize("text", [YAML, JSON], ids=["yaml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(write, text, encoding, newline):
    text = text.replace("cat_", "商品 ä").replace("\n", newline)
    loaded = Request.load(write(text.encode(encoding), "request.txt"))
    assert loaded.to_json() == CLEAN.to_json().replace("cat_", "商品 ä")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("INT8", "int8"),
        ("INT8", "DataType.INT8"),
        ("SUM", "PoolingType.SUM"),
        ("table_wise", "TABLE_WISE"),
        ("table_wise", "ShardingType.TABLE_WISE"),
        ("embedding_bag", "EmbeddingBagCollection"),
        ("40000000", "4e7"),
        ("40000000", "4.0E+7"),
        ("40000000", "40000000.0"),
        ("40000000", "40_000_000"),
        ("40000000", '"40000000"'),
        ("40000000", "!!int 40000000"),
        ("pooling_factors: 3", "pooling_factors: '3.0'"),
        ("false", "False"),
        ("false", "no"),
        ("16GiB", "16 Gi  # each"),
        ("model:", "# A comment.\n---\nmodel:"),
        ("host}\n", "host}\n---\n"),
        ("{name: cat_1,", "{<<: {name: other, embedding_dim: 8, pooling: SUM}, name: cat_1,"),
    ],
)
def test_other_spellings_give_the_same_request(write, old, new):
    assert Request.load(write(edited(old, new))).to_json() == CLEAN.to_json()


def test_anchors_and_merges(write):
    text = edited("- name: cat_0", "- &first\n          name: &name cat_0")
    text = edited("{name: cat_1, num_embeddings: 1000,", "{name: cat_1, <<: [*first],", text)
    loaded = Request.load(write(edited("  cat_0: {", "  *name : {", text)))
    second = loaded.model.modules[0].tables[1]
    assert (second.name, second.num_embeddings, second.embedding_dim) == ("cat_1", 40_000_000, 64)
    assert loaded.constraints == CLEAN.constraints


@pytest.mark.parametrize(
    "name", ["no", "007", "7", "1.10", "1e3", "1e-05", "0x1F", "true", "on", "2024-01-01", "12:30"]
)
def test_a_bare_name_stays_as_written(write, tmp_path, name):
    text = edited("pooling: SUM", f"feature_names: [{name}]", edited("cat_0", name))
    loaded = Request.load(write(edited("host", name, text)))
    first = loaded.model.modules[0].tables[0]
    assert (first.name, first.feature_names) == (name, (name,))
    assert loaded.rules()[0].device_group == (name,)
    loaded.save(tmp_path / "saved.yaml")
    assert Request.load(tmp_path / "saved.yaml") == loaded


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("40000000", "40,000,000", 8, "num_embeddings: the comma in '40,000,000' is ambiguous"),
        ("1000,", "1,000,", 13, "tables[1].num_embeddings: the comma in '1,000' is ambiguous"),
        ("1000,", "200,000,000,", 13, "'200,000,000' is ambiguous: write '200000000'"),
        ("dim: 64}", "dim: 1,024,000}", 13, "write '1024000'"),
        ("256GiB", "1,024,000MiB", 21, "write '1024000MiB'"),
        ("factors: 3", "factors: 2,5", 12, "write '25' or '2.5'"),
        ("40000000", "40.000", 8, "the point in '40.000' is ambiguous"),
        ("dim: 128", "dim: 0128", 9, "leading zeros"),
        ("dim: 128", "dim: 2:08", 9, "must be a number"),
        ("memory: 16GiB", "memory: 16", 19, "memory: 16 needs a unit"),
        ("a100", "a10", 20, "hardware: no hardware preset is named 'a10'; did you mean"),
        ("embedding_dim: 128", "embeding_dim: 128", 9, "did you mean 'embedding_dim'?"),
        ("          embedding_dim: 128\n", "", 7, "tables[0].embedding_dim: is required"),
        ("  cat_0: {", "  cat.0: {", 25, "[\"cat.0\"]: matches no table; did you mean 'cat_0'?"),
        ("pooling: SUM", "data_type: FP16", 11, "'data_type' is given twice, first on line 10"),
        ("name: cat_0", "name: null", 7, "put it in quotes"),
        ('"cat_*"', "*_0", 24, "needs quotes"),
        ('"cat_*"', "*", 24, "needs quotes"),
        ("      kind", "\tkind", 4, "not tabs"),
        ("kind: ", "kind:\xa0", 5, "no-break space"),
        ("model:", "```yaml\nmodel:", 1, "Markdown fence"),
        ("batch_size", "---\nbatch_size", 23, "a second YAML document"),
        ("256\n", "!!python/name:os.getcwd ''\n", 22, "tag"),
        ("256\n", "&self [*self]\n", 22, "no finished anchor"),
        ("batch_size", "[a]", 22, "a key must be text"),
    ],
)
def test_a_fault_in_yaml_has_its_file_and_line(write, old, new, line, words):
    path = write(edited(old, new))
    message = str(refusal(Request.load, path))
    assert message.startswith(f"{path}:{line}: ")
    assert words in message


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [("embedding_dim: 128", "embeding_dim: 128", 9), ("  cat_0: {", "  cat.0: {", 25)],
)
def test_a_comma_in_a_size_hides_no_other_fault(write, old, new, line):
    error = refusal(Request.load, write(edited(old, new, edited("256GiB", "1,5GiB"))))
    assert {problem.line for problem in error.problems} == {line, 21}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"embedding_dim": 64', '"embedding_dim": 0', "tables[1].embedding_dim: must be at least"),
        ('"embedding_dim": 64', '"name": "again"', "tables[1].name: the key 'name' is given twice"),
        ('"row_wise"', '"row"', "constraints.cat_*.sharding_types[1]: 'row' is not known"),
        ("1000,", "1,000,", "the comma in '1,000' is ambiguous"),
        ('factors": 3', 'factors": NaN', "finite"),
        ('"batch_size"', '// most\n"batch_size"', "JSON has no comments"),
    ],
)
def test_a_fault_in_json_has_its_file_and_line(write, old, new, words):
    path = write(edited(old, new, JSON), "request.json")
    line = JSON[: JSON.index(old)].count("\n") + 1
    message = str(refusal(Request.load, path))
    assert message.startswith(f"{path}:{line}: ")
    assert words in message


@pytest.mark.parametrize("kind", [Request, Topology, Plan])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"# nothing\n", "is empty"),
        (b"just words", "must be a mapping"),
        (b"[1]", "must be a mapping"),
        (b'{"model": {"modu', "ends too early"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        ("name: é".encode("latin-1"), "save it as UTF-8"),
        (codecs.BOM_UTF16_LE + b"a\0\0\xd8", "not text"),
        (b"abc: \x00\x01", "control characters"),
        (b'{"batch_size": ' + b"9" * 5000 + b"}", "digits"),
    ],
)
def test_a_file_that_is_no_document(write, kind, content, words):
    path = write(content, "input")
    message = str(refusal(kind.load, path))
    assert message.startswith(str(path))
    assert words in message


@pytest.mark.parametrize(
    "content",
    [
        "name,num_embeddings,embedding_dim\nusers,1000,16\n",
        "##########\n# --- Planner Statistics --- #\n##########\n",
        "train_config {\n  num_epochs: 1\n}\nfeature_configs {\n  embedding_dim: 16\n}\n",
        "model: {name: dlrm, layers: [512, 256]}\nbatch_size: 64\noptimizer: sgd\n",
        '{"architectures": ["DLRM"], "embedding_dim": 16}',
        "[tool]\nname = 'x'\n",
        "param | sharding type\n----- | ---\nusers: a: b\n",
    ],
)
def test_another_kind_of_file_is_told_how_to_become_a_request(write, content):
    other = write(content, "other")
    for files in ([other], [write(YAML), other]):
        (problem,) = refusal(Request.load, *files).problems
        assert problem.file == str(other)
        assert "This is not a request" in problem.message
        assert "`shardplan example`" in problem.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", [YAML + "  a: b: c\n", YAML + "optimizer: sgd\n", "batch_sise: 8"])
def test_a_request_with_a_fault_is_still_called_one(write, text, encoding):
    assert "not a request" not in str(refusal(Request.load, write(text.encode(encoding))))


def test_a_path_that_is_no_file(tmp_path):
    assert str(refusal(Request.load, tmp_path)) == f"{tmp_path}: cannot be read: Is a directory"
    assert "No such file" in str(refusal(Plan.load, tmp_path / "absent"))
    assert "not a valid path" in str(refusal(Topology.load, "a\0b"))
    assert "a file's path is needed" in str(refusal(Request.load, 0))


def test_messages_are_safe_for_a_terminal_and_can_be_pickled(write):
    data = DATA | {"\x1b[2J": 1, "target": "\x1b[2J" + "x" * 10_000}
    error = refusal(Request.load, write(json.dumps(data), "\x1b[2J.json"))
    assert len(error.problems) == 2
    assert "\x1b" not in str(error)
    assert len(str(error)) < 1000
    assert pickle.loads(pickle.dumps(error)).problems == error.problems


def test_files_are_merged_by_top_level_key(write, tmp_path):
    before, after = YAML.split("topology:")
    model, rest = write(before, "model.yaml"), write("topology:" + after, "rest.yaml")
    assert Request.load(model, rest) == Request.load(rest, model, model) == CLEAN

    wrong = write(edited("16GiB", "16", "topology:" + after), "wrong.yaml")
    assert str(refusal(Request.load, model, wrong)).startswith(f"{wrong}:6: topology.")
    assert str(refusal(Request.load, model)) == f"{model}: topology: is required"
    clash = str(refusal(Request.load, model, rest, write("batch_size: 8", "batch.yaml")))
    assert "batch.yaml:1: batch_size: is also given in" in clash
    assert "rest.yaml" in clash

    CLEAN.topology.save(tmp_path / "saved.json")
    assert Request.load(model, tmp_path / "saved.json").topology == CLEAN.topology


def test_a_topology_loads_with_or_without_its_key(write):
    assert Topology.load(write(YAML)) == CLEAN.topology
    assert Topology.load(write(yaml.safe_dump(DATA["topology"]))) == CLEAN.topology
    message = str(refusal(Topology.load, write(edited("16GiB", "16"))))
    assert ":19: topology.device_groups[0].memory: " in message


@pytest.mark.parametrize("model", sorted(CONFIGS.glob("models/*")), ids=lambda path: path.stem)
def test_the_examples_read_as_a_yaml_library_reads_them(model):
    topology = CONFIGS / "topologies" / "eight_gpus.yaml"
    data = {}
    for path in (model, topology):
        data |= yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    assert Request.load(model, topology) == Request.parse(data)
