"""One module for each page. Pages only lay out."""
