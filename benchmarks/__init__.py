"""The benchmarks. README.md has their methods and results."""
