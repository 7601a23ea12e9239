"""What several tests share: builders, an oracle, an independent checker, and real servers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
