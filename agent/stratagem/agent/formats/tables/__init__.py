"""Tabular data for the advisor and for network learning: the columnar `Table`, the CSV reader and type inference."""
