"""The typed gRPC client.

`agent` and `advisors` implement the `Agent` and `Advisors` protocols on a `connection`, which handles retries and
failover. `credentials` configures TLS and the bearer token.
"""
