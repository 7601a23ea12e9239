"""Small requests for a test server. Each number of rows gives a different plan."""

import json


def request(rows=1000, **changes):
    tables = [
        {"name": "users", "num_embeddings": rows, "embedding_dim": 16},
        {"name": "items", "num_embeddings": 5000, "embedding_dim": 32},
    ]
    return {
        "model": {"modules": [{"path": "sparse", "kind": "embedding_bag", "tables": tables}]},
        "topology": {
            "device_groups": [{"name": "host", "compute_device": "cpu", "memory": "1GiB"}]
        },
        **changes,
    }


def post(server, rows=1000, **changes):
    return server.http.post("/v1/plans", content=json.dumps(request(rows, **changes)))


def code_of(response):
    """The status and the code of a problem document."""
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]
