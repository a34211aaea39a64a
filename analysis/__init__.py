"""Statistical analysis of experiments and lift studies.

- `experiment` analyses one A/B test, from exposures and events to a decision, and plans tests.
- `launch` learns from past experiments how much of a screen's effect survives a launch, and sizes
  confirmation tests.
- `lift` runs a meta-analysis of many conversion lift studies.
"""
