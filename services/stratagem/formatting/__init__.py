"""Formatting of results as text and as table rows, shared by the command line and the HTML reports."""
