"""A result in words and charts, for the terminal, the dashboard and the HTML report."""
