"""`splitlab report`: a notebook run over a grid, and held against an earlier report."""
