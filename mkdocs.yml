site_name: rope_kernels
strict: true
theme: readthedocs

nav:
  - index.md
  - guide.md
  - compile.md
  - engines.md
  - vllm.md
  - sglang.md
  - transformers.md
  - configs.md
  - quantization.md
  - latent.md
  - projections.md
  - activations.md
  - migration.md
  - examples.md
  - numerics.md
  - engine-performance.md
  - performance.md
  - Full results:
      - results/vllm.md
      - results/sglang.md
      - results/kernels.md
      - results/gemms.md
      - results/bandwidth.md
      - results/host.md
  - support.md
  - api.md
  - contributing.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              # RoPEForward inherits its constructor.
              warn_unknown_params: false
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
