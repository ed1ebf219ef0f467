"""Foreword's CPU cost beside vllm-rs and transformers. Run `python -m benchmarks --help` from the repository root."""
