site_name: ragbag
use_directory_urls: false  # so that the pages also open from disk
strict: true
hooks: [docs/site_pages.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: repository/

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # the theme would fetch its fonts from Google
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      # The same anchors as on GitHub, where the pages are read too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}  # tests/test_help.py checks the arguments
            docstring_section_style: list
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
