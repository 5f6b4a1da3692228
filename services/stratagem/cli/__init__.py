"""The `stratagem` command line, built on Cyclopts.

- `main` is the entry point and maps errors to exit codes. `app` is the tree of command names.
- `commands` has one function for each command, whose signature declares its options. `options` has the shared ones.
- `context` turns options into a mission and an agent. `rendering` formats results, and `output` writes them.

Importing `stratagem.agent` takes much longer than parsing a command line. Modules that `app` imports therefore import
it, and `context` and `rendering`, only inside functions, so that `--help` and usage errors are immediate.
"""
