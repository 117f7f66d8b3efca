site_name: tensorspecs
theme: readthedocs
exclude_docs: "*.py*"
nav:
  - Begin:
      - Getting started: index.md
      - Installation: install.md
  - Describe values:
      - Kinds of spec: kinds.md
      - Masks: masks.md
      - Devices and dtypes: devices.md
      - Saving and loading: files.md
  - Train:
      - Training an agent: policies.md
      - Teams: teams.md
      - Encoding observations: encoder.md
      - Features: features.md
      - Distributions: distributions.md
      - Modules: modules.md
      - Packed values: packed.md
      - Compiling and exporting: compile.md
  - Check data:
      - Checking data: checking.md
      - Which episodes to drop: episodes.md
      - Statistics and inferred specs: statistics.md
      - Comparing specs: diff.md
      - Robot data: robots.md
      - The command line: cli.md
  - Other libraries:
      - Gymnasium, dm_env, PettingZoo: gymnasium.md
      - TorchRL: torchrl.md
  - Extend:
      - A kind of your own: custom_kinds.md
      - Architecture: architecture.md
      - Maintenance: maintenance.md
  - Look up:
      - Guarantees: laws.md
      - Dataset formats: datasets.md
      - The JSON format: format.md
      - Performance: performance.md
      - API reference: api.md
validation:
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/example_sections.py]
            heading_level: 3
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_options: {warn_missing_types: false}
