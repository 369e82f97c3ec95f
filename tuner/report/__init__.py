"""This package puts a result into words and charts, for the terminal and the browser."""
