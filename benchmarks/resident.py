"""This process's memory, by Linux's own count."""

from pathlib import Path


def resident_bytes(field: str = "VmRSS") -> int:
    """VmHWM is the peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
