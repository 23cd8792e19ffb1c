from pathlib import Path

# The tests of a wheel run without the benchmarks.
if not (Path(__file__).parents[2] / "bench").is_dir():
    collect_ignore_glob = ["test_*.py"]
