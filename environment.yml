name: splitlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  # PoCL is the built-in CPU device. The Makefile adds the bridge to the system's own drivers.
  - pyopencl
  - pocl-cpu
  - numpy
  - pandas
  - matplotlib-base
  - rich
  - typer
  - jupyterlab
  - anywidget
  - ipywidgets
  - papermill
  - cloudpickle
  - tqdm
  - pip
