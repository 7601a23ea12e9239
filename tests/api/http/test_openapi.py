"""schemathesis against the live service: no 500, and every reply matches the spec."""

import subprocess
import sys

# Left out: that a request which fits the schema is accepted (it may have no plan), and that one
# which does not is refused (numbers in quotes and `int8` are read on purpose).
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
]


def test_every_reply_matches_the_spec(server, tmp_path):
    before = server.metric("shardplan_requests_total", method="POST", status="200")
    # Requests that fit the schema go deepest, and are the quickest to generate.
    options = ["--seed=1", "--max-examples=10", "--phases=examples,fuzzing", "--mode=positive"]
    run = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *options,
            f"--checks={','.join(CHECKS)}",
            "--request-timeout=120",
            "--generation-database=none",
            "--suppress-health-check=all",
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert server.metric("shardplan_requests_total", method="POST", status="200") > before
