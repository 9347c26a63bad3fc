site_name: regrax
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false }
            heading_level: 3
            inherited_members: true
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
nav:
  - Getting started: index.md
  - Recipes: recipes.md
  - Statistics: statistics.md
  - Inference and diagnostics: inference.md
  - Fixed effects and panels: panels.md
  - Resampling: resampling.md
  - Many models: many-models.md
  - Simulation and scale: simulation.md
  - Frames and formulas: frames.md
  - Reports and plots: output.md
  - Saving results: saving.md
  - Command line: command-line.md
  - Inside JAX: jax.md
  - Sharding and accelerators: devices.md
  - Precision and limits: precision.md
  - Options in combination: options.md
  - From statsmodels, R or Excel: coming-from.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API: api.md
