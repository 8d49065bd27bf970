"""Several replicas: routers, and KV transfer between prefill and decode."""
