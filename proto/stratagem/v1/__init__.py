"""The messages and services of `stratagem.v1`, generated from the `.proto` files beside them."""
