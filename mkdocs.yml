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
  - models.md
  - deployment.md
  - transformers.md
  - configs.md
  - quantization.md
  - latent.md
  - projections.md
  - norm.md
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
      - results/chains.md
      - results/shapes.md
      - results/bandwidth.md
      - results/host.md
  - support.md
  - troubleshooting.md
  - api.md
  - contributing.md
  - kernel-design.md

# api.md links to these generated pages.
not_in_nav: /api/*.md

validation:
  omitted_files: warn
  anchors: warn
