"""The C runtime under c/, which exports carry and tuning loads."""

from pathlib import Path


def runtime_source(name: str) -> str:
    return (Path(__file__).with_name("c") / name).read_text(encoding="utf-8")
