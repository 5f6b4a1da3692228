"""Stratagem over gRPC: a typed client (`client`), the server (`server`) and its durable stores (`stores`)."""

from stratagem.services.client.agent import Client
from stratagem.services.client.credentials import Credentials

__all__ = ["Client", "Credentials"]
