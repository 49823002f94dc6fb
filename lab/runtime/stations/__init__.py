"""One worker's part in a run: its uploads, launches and downloads, and the merge after them."""
