"""What the benchmarks share: models, engines, baselines, traffic and reports."""
