site_name: jaxsingreg
strict: true
# So that the manual can be read straight from the disk.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, jaxsingreg, notebooks]

theme:
  # Its fonts and scripts are bundled; highlight.js would be fetched, so Pygments colours the code.
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Manual:
      - model.md
      - precision.md
      - inference.md
      - data-frames.md
      - derivatives.md
      - scaling.md
      - identification.md
      - errors-in-variables.md
      - plots.md
      - performance.md
      - papers.md
      - architecture.md
  - Notebooks:
      - notebooks/README.md
      - notebooks/1-why-fix-the-rank.md
      - notebooks/2-monte-carlo.md
      - notebooks/3-descent.md
      - notebooks/4-conservation-law.md
      - notebooks/5-identify-and-control.md
      - notebooks/6-cost-shares.md
      - notebooks/7-errors-in-variables.md
  - Reference:
      - jaxsingreg: api/index.md
      - estimator: api/estimator.md
      - nn: api/nn.md
      - sysid: api/sysid.md
      - eiv: api/eiv.md
      - plot: api/plot.md
  - About:
      - CHANGELOG.md
