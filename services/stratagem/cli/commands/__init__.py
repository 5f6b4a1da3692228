"""One function for each command. Its signature declares the options, and its docstring is the help text.

A command works through the `Agent` or `Advisors` protocol, so the same code serves local and remote use. The slow
imports are inside the functions, because all of these modules but `server` are imported at start-up.
"""
