"""The gRPC server.

`lifecycle` starts and stops it with the settings in `config`. Each call passes `dispatcher`, which checks it with
`authentication`, admits it to one of the `worker_pools`, runs its handler and records it in `telemetry`. The handlers
are in `planner_handlers`, `run_handlers` and `advisor_handlers`, and share `handler` and `request_parsing`.
`run_notifier` wakes the streams that watch a run.
"""
