import json
import tracemalloc

import pytest

from shardplan import Request, Topology
from tests.support.documents import group, refusal, request, table

SHARDS = [{"sharding_type": "row_wise", "device_group": "gpu", "shards": [{}] * 250_001}] * 2


def test_the_largest_real_sizes_pass():
    tables = [table(f"t{i}") for i in range(20_000)]
    exact = {f"t{i}": {"ranks": i % 1024} for i in range(20_000)}
    globs = {key: {"colocate": "x"} for i in range(100, 400) for key in (f"t{i}*", f"*{i}*")}
    data = request(tables, [group("gpu", "cuda", world_size=1024)], constraints=exact | globs)
    rules = Request.model_validate_json(json.dumps(data)).rules()
    assert [(rules[i].ranks, rules[i].colocate) for i in (1025, 19_999)] == [
        ((1,), "x"),
        ((543,), "x"),
    ]
    assert rules[5555].colocate is None


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            request({"a": [{}] * 25_000, "b": [{}] * 25_001}),
            "50,001 tables are over the limit of 50",
        ),
        (request([table("a", num_embeddings=2**40 + 1)]), "limit of 1,099,511,627,776"),
        (request([table("a", num_embeddings="1e999")]), "limit of 1,099,511,627,776"),
        (request([table("a", embedding_dim=10**5000)]), "limit of 1,048,576"),
        (request([table("a", access_cdf=[[1, 0]] * 1025)]), "points are over the limit of 1,024"),
        (request([table("a" * 513)]), "characters are over the limit of 512"),
        (request([table(n, num_embeddings=2**40, embedding_dim=512) for n in "ab"]), "of weights"),
        (request([table("a", pooling_factors=2**24)], batch_size=2**24), "bytes for one batch"),
        (request(groups=[group("g", world_size=10**12)]), "limit of 4,096"),
        (request(groups=[group(n, world_size=2049) for n in "ab"]), "4,098 ranks are over"),
        (request(groups=[{}] * 65), "65 device groups are over the limit of 64"),
        (request(groups=[group("g", memory="2PiB")]), "limit of 1,125,899,906,842,624"),
        (request(constraints={f"{i}*": {} for i in range(4097)}), "globs are over the limit"),
        (request(previous={"id": "x", "groups": SHARDS}), "500,002 shards in a plan are over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named(data, words):
    assert words in str(refusal(Request.parse, data))


def test_the_work_of_matching_globs_is_limited():
    tables = [table(f"{i:0500}") for i in range(2000)]
    data = request(tables)
    data["constraints"] = {"*" + "?" * count + "*": {} for count in range(400, 410)}
    assert "matching the globs is over the limit" in str(refusal(Request.parse, data))


def laughs():
    lines = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)]
    return "\n".join(["a0: &a0 [x]", *lines])


def deep_aliases():
    return "\n".join(["a0: &a0 []", *(f"a{i}: &a{i} [*a{i - 1}]" for i in range(1, 40))])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (laughs, "YAML aliases expand to over the limit of 2,000,000 values"),
        (deep_aliases, "nesting is over the limit of 32"),
        (lambda: "[" * 33 + "]" * 33, "nesting is over the limit of 32"),
        (lambda: '{"a":' * 100_000, "nesting is over the limit of 32"),
        (lambda: "a: " + "[" * 100_000, "nesting is over the limit of 32"),
        (lambda: "[" + "{}," * 1_100_000 + "{}]", "values are over the limit of 2,000,000"),
        (lambda: "- a\n" * 2_100_000, "values are over the limit of 2,000,000"),
        (lambda: "- num_embeddings: 1\n" * 50_001, "tables are over the limit of 50,000"),
    ],
)
def test_a_hostile_document_is_refused_without_being_built(make, words):
    content = make().encode()
    tracemalloc.start()
    try:
        message = str(refusal(Request.model_validate_json, content))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert words in message
    assert peak < 2 * len(content) + 2**20


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("wb") as file:
        file.truncate(2**32)
    assert "4,294,967,296 bytes are over the limit of 33,554,432" in str(
        refusal(Request.load, path)
    )
    assert "over the limit of 33,554,432" in str(refusal(Topology.load, "/dev/zero"))


def test_a_flood_of_faults_is_cut_short():
    wrong = [table(f"t{i}", **{f"field{i}": 1}) for i in range(20_000)]
    assert len(refusal(Request.parse, request(wrong)).problems) == 20
    tables = [table(f"feature_{i}_table") for i in range(5000)]
    keys = {f"feature_{i}_tabel": {} for i in range(4000, 5000)}
    problems = refusal(Request.parse, request(tables, constraints=keys)).problems
    assert len(problems) == 20
    assert "did you mean 'feature_4000_table'?" in problems[0].message
