"""Small requests for a test server. Each number of rows gives a different plan."""

import json

from tests.support.fleets import fleet_data, machine, of_gib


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


def fleet_request(per_s=200, **changes):
    """Each rate gives a different fleet. With one kind of machine, it is sized quickly."""
    return fleet_data([of_gib("users", 1)], [machine("small")], per_s, **changes)


def post_fleet(server, per_s=200):
    return server.http.post("/v1/fleets", json=fleet_request(per_s))


def code_of(response):
    """The status and the code of a problem document."""
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]
