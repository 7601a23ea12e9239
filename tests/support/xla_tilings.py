"""What XLA itself does with some shardings, recorded with JAX 0.10.2 on 32 CPU devices."""

import json
from pathlib import Path

_RECORDED = json.loads(Path(__file__).with_name("xla_tilings.json").read_text())
CASES = _RECORDED["cases"]
PARSER_CASES = _RECORDED["parser_cases"]


def slices_of(case):
    held = case["slices_by_device_id"]
    return {int(device): [tuple(span) for span in spans] for device, spans in held.items()}
