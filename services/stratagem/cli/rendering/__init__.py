"""Formats results as plain text for a terminal. The rows that HTML reports share come from `stratagem.formatting`."""
