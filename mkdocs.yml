site_name: tensorspecs
theme: readthedocs
nav:
  - Overview: index.md
  - Kinds: kinds.md
  - Masks: masks.md
  - Devices and dtypes: devices.md
  - Files: files.md
  - Checking data: checking.md
  - Robot data: robots.md
  - Policies: policies.md
  - Modules and export: modules.md
  - Gymnasium, dm_env, PettingZoo: gymnasium.md
  - Migrating from TorchRL: torchrl.md
  - A kind of your own: custom_kinds.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API reference: api.md
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_options: {warn_missing_types: false}
